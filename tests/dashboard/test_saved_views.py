import json
import os

import pytest
from streamlit.testing.v1 import AppTest

from tracker.dashboard.saved_views import SavedViews
from tracker.errors import TrackerError


def test_a_view_of_any_name_is_one_file_in_the_first_format(data):
    views, name = SavedViews(data), "../é/\0"
    for run in ("a", "b"):
        views.save(name, "metrics", {"run": [run]})
    [file] = (path for path in data.path.rglob("*") if path.is_file())
    assert file.parent == data.path / "views"
    stored = {"format": 1, "name": name, "page": "metrics", "parameters": {"run": ["b"]}}
    assert json.loads(file.read_text()) == stored
    views.delete(name)
    assert views.read() == ([], [])


@pytest.mark.parametrize(
    ("content", "why"),
    [(b'{"format": 2}', "a newer version"), (b'{"format": 1, "na', "truncated"), (b"\xff", "JSON")],
)
def test_a_file_that_cannot_be_read_is_named_and_left_alone(data, content, why):
    views = SavedViews(data)
    views.save("spoilt", "runs", {})
    [file] = (data.path / "views").iterdir()
    file.write_bytes(content)
    views.save("whole", "runs", {})
    [view], [problem] = views.read()
    assert view.name == "whole" and file.name in problem and why in problem
    with pytest.raises(TrackerError, match="cannot be read"):
        views.save("spoilt", "runs", {})
    assert file.read_bytes() == content


def test_a_failure_to_save_names_its_cause(data):
    with pytest.raises(TrackerError, match="needs a name"):
        SavedViews(data).save("", "runs", {})
    data.path.mkdir(parents=True, exist_ok=True)
    (data.path / "views").touch()
    with pytest.raises(TrackerError, match="cannot use"):
        SavedViews(data).save("a", "runs", {})


@pytest.mark.parametrize(("may_write", "buttons"), [(True, 3), (False, 0)])
def test_a_reader_of_the_folder_sees_its_views_and_cannot_change_them(
    data, monkeypatch, may_write, buttons
):
    SavedViews(data).save("for the paper", "runs", {"q": ["vit"]})
    monkeypatch.setenv("TRACKER_DIR", str(data.path))
    monkeypatch.setattr(os, "access", lambda path, mode: may_write)  # root may write anywhere
    script = "from tracker.dashboard import view_menu; view_menu.button('runs')"
    app = AppTest.from_string(script, default_timeout=300).run()
    shown = "".join(one.proto.json for one in app.get("bidi_component"))
    assert "./?q=vit" in shown and "for the paper" in shown
    assert (len(app.button), "only read" in shown) == (buttons, not may_write)
