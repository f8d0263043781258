import json
import os
import shutil
import stat

import pytest

from tests.support.command_line import CommandLine
from tests.support.writing import WrittenRun
from tracker.errors import TrackerError
from tracker.history.data_set import History
from tracker.runners.probe.events import ExitEvent, ProcessEvent, StepEvent, UpdateEvent
from tracker.runners.probe.log import Log
from tracker.storage import Folder


def files(history):
    return {path: path.read_bytes() for path in history.rglob("*") if path.is_file()}


def before_next(monkeypatch, owner, method, act):
    """`act` happens once, just before the next call of the method."""
    original = getattr(owner, method)

    def delayed(*args):
        monkeypatch.setattr(owner, method, original)
        act()
        return original(*args)

    monkeypatch.setattr(owner, method, delayed)


def test_only_runs_that_have_ended_are_published(one, history, snapshot):
    one.finish("done", project="digits")
    one.finish("private")
    WrittenRun(one.data, "going", run_id="going", project="digits").step(1)
    result = one("publish", "--project", "digits")
    assert [result.stdout, result.stderr, one.refusal("publish", "going")] == snapshot
    assert one.published(history) == {"done": []}


def test_publishing_again_sends_what_changed_and_rewrites_nothing(one, history, snapshot):
    one.finish("first")
    one("publish")
    before = files(history)
    assert one("publish").stdout == snapshot(name="unchanged")
    assert files(history) == before

    one("tag", "first", "best", "--name", "renamed")
    assert one("publish").stdout == snapshot(name="updated")
    after = files(history)
    assert before.items() < after.items()
    added = {path.name for path in after.keys() - before if path.suffix != ".json"}
    assert added == {"runs.parquet", "events.parquet", "edits.zip"}
    assert one.published(history) == {"renamed": ["best"]}
    for view in ("steps", "events"):
        [row] = one.ask(history, f"SELECT count(*) AS n FROM {view}")
        assert [(row["n"],)] == one.rows(f"SELECT count(*) FROM {view}")


def test_a_run_that_went_on_replaces_its_earlier_version(one, other, history):
    run = one.finish("resumed")
    one("publish")
    other("pull", "resumed")
    later = Log(
        run.folder.path, ProcessEvent(role="rank", attempt=1, rank=0, world_size=1, pid=5_000_009)
    )
    later.write(StepEvent(step=1, loss=0.25))
    later.write(ExitEvent(code=0))
    later.close()
    one("publish")
    other("tag", "resumed", "seen")
    other("publish")  # from its shorter copy
    query = "SELECT attempt, count(*) AS n FROM steps GROUP BY ALL ORDER BY ALL"
    assert one.ask(history, query) == [{"attempt": 0, "n": 4}, {"attempt": 1, "n": 1}]
    assert one.published(history) == {"resumed": ["seen"]}


def test_no_reader_sees_a_run_before_its_last_file(one, other, history, monkeypatch):
    one.finish("whole")
    put, seen = Folder._write, []

    def put_and_look(folder, name, fill):
        put(folder, name, fill)
        seen.append(len(History(str(history), pytest.fail).newest()))

    monkeypatch.setattr(Folder, "_write", put_and_look)
    one("publish")
    assert len(seen) > 5
    assert seen == [0] * (len(seen) - 1) + [1]


def test_a_publish_that_is_cut_off_shows_nothing_and_can_be_repeated(one, history, monkeypatch):
    def fail():
        raise TrackerError("cannot write: No space left on device.")

    one.finish("cut")
    before_next(monkeypatch, History, "commit", fail)
    one("publish", code=125)
    assert one.ask(history, "FROM steps") == []
    one("publish")
    assert len(one.ask(history, "FROM steps")) == 4


def test_edits_that_two_stores_publish_at_once_are_both_kept(one, other, history, monkeypatch):
    one.finish("shared")
    one("publish")
    other("pull", "shared")
    one("tag", "shared", "mine")
    other("tag", "shared", "theirs", "--name", "renamed")
    before_next(monkeypatch, History, "commit", lambda: other("publish"))
    one("publish")
    assert one.published(history) == {"renamed": ["mine", "theirs"]}
    before = files(history)
    other("publish")
    assert files(history) == before
    assert other.rows("SELECT list_sort(tags) FROM runs") == [(["mine", "theirs"],)]


def test_an_edit_made_during_a_publish_is_not_lost(one, history, monkeypatch):
    run = one.finish("busy")
    before_next(
        monkeypatch,
        type(one.store),
        "views",
        lambda: run.folder.edit(UpdateEvent(add_tags=["late"])),
    )
    one("publish")
    assert one.published(history) == {"busy": ["late"]}


def test_processes_that_start_a_history_together_publish_each_run_once(one, other, history):
    one.finish("both")
    shutil.copytree(one.data.path, other.data.path)
    one.finish("first")
    other.finish("second")
    for process in [CommandLine(desk.data).start("publish") for desk in (one, other)]:
        _, errors = process.communicate()
        assert (process.returncode, errors) == (0, "")
    rows = one.ask(history, "SELECT run_id, count(*) AS n FROM steps GROUP BY ALL")
    assert {row["run_id"]: row["n"] for row in rows} == {"both": 4, "first": 4, "second": 4}


def test_two_runs_with_one_id_are_never_mixed(one, other, history):
    one.finish("mine", run_id="job-1")
    other.finish("theirs", run_id="job-1")
    other.finish("fine")
    one("publish")
    before = other.files()
    assert "different runs with one id" in other.refusal("publish")
    assert "different runs with one id" in other.refusal("pull", "mine")
    assert other.files() == before
    assert one.published(history).keys() == {"mine", "fine"}


def test_force_mends_a_run_whose_files_were_lost(one, history):
    one.finish("lost")
    one("publish")
    shutil.rmtree(history / "data")
    assert "steps.parquet" in one.refusal("sql", "--history", history, "FROM steps")
    one("publish", "--force")
    assert len(one.ask(history, "FROM steps")) == 4


def test_files_take_the_permissions_of_the_folder_whatever_the_umask(one, history):
    one.finish("shared")
    history.mkdir()
    history.chmod(0o770)
    umask = os.umask(0o077)
    try:
        one("publish")
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in history.rglob("*")}
    assert modes == {(True, 0o770), (False, 0o660)}


@pytest.mark.parametrize("pattern", ["tracker-history.json", "versions/*.json"])
def test_a_newer_format_is_refused_and_left_as_it_is(one, history, pattern):
    one.finish("run")
    one("publish")
    [file] = history.glob(pattern)
    file.write_text(json.dumps({"format": 2}))
    before = files(history)
    where = ("--history", history)
    for command in (["publish"], ["pull", "run"], ["runs", *where], ["sql", *where, "FROM runs"]):
        assert one.refusal(*command).endswith("knows up to 1. Upgrade tracker.")
    assert files(history) == before


def test_a_place_that_is_no_history_is_refused(one, tmp_path, monkeypatch):
    monkeypatch.delenv("TRACKER_HISTORY", raising=False)
    one.finish("run")
    (tmp_path / "file").touch()
    for reason, arguments in {
        "say where the history is": ["publish"],
        "holds other files": ["publish", "--history", tmp_path],
        "is not a folder": ["publish", "--history", tmp_path / "file"],
        "neither a folder nor a bucket": ["publish", "--history", "s4://bucket"],
        "holds no history": ["pull", "run", "--history", tmp_path / "missing"],
    }.items():
        assert reason in one.refusal(*arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "one"]
