import doctest
import json
import re
import subprocess
import sys

import pandas as pd
import pytest

import tracker as wandb
from tests.support.command_line import ROOT
from tests.support.writing import WrittenRun
from tracker.reading import filters
from tracker.runners.probe.events import FileEvent, MediaEvent, MetricsEvent
from tracker.runners.probe.instruments.script import media_files

PAGE = (ROOT / "docs" / "reading.md").read_text()


def test_the_examples_print_what_the_page_shows(cli):
    [script] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    subprocess.run([sys.executable, "-c", script], cwd=cli.cwd, env=cli.env, check=True)
    examples = doctest.DocTestParser().get_doctest(PAGE, {}, "reading.md", None, 0)
    outcome = doctest.DocTestRunner().run(examples)
    assert outcome.attempted and not outcome.failed


def test_the_fields_and_operators_are_those_of_the_code():
    rows = dict(re.findall(r"\| (Fields|Tests|Joins) \| (.*)", PAGE))
    listed = {part: set(re.findall(r"`([$a-z_]+)`", cell)) for part, cell in rows.items()}
    known = filters._ATTRIBUTES, filters._OPERATORS, filters._JOINS
    assert list(listed.values()) == list(map(set, known))


def test_an_export_script_written_for_wandb(data, tmp_path):
    written = WrittenRun(data, "r", 1, project="p", config={"lr": 1}, summary={"acc": 0.5})
    written.ranks[0].write(MetricsEvent(time=2e9, step=0, values={"acc": 0.5}))
    written.end()
    runs = wandb.Api(timeout=19).runs("team/p", per_page=10)
    rows = [{"name": run.name, **run.config, **run.summary._json_dict} for run in runs]
    pd.DataFrame(json.loads(json.dumps(rows))).to_csv(tmp_path / "runs.csv")
    exported = pd.read_csv(tmp_path / "runs.csv")[["name", "lr", "acc", "_step"]]
    assert exported.values.tolist() == [["r", 1, 0.5, 0]]
    history = wandb.Api().run(f"team/p/{runs[0].id}").history()
    assert [(row["_timestamp"], row["acc"]) for _, row in history.iterrows()] == [(2e9, 0.5)]


def test_files_are_copied_out_under_their_names_and_nowhere_else(data, tmp_path):
    written = WrittenRun(data, ranks=1)
    copy = media_files.store(written.folder.path, b"{}", media_files.SAVED)
    image = media_files.store(written.folder.path, b"\x89PNG", "png")
    for name in ("sub/a.json", "../escape"):
        written.ranks[0].write(FileEvent(name=name, file=copy, bytes=2))
    written.ranks[0].write(MediaEvent(step=0, key="i", kind="image", file=image))
    run, root = wandb.Api().run(written.end().id), tmp_path / "out"
    assert [(file.name, file.size) for file in run.files()] == [("../escape", 2), ("sub/a.json", 2)]
    with run.file("sub/a.json").download(root) as opened:
        assert json.load(opened) == {}
    run.file(run.history()["i"][0]["path"]).download(root).close()
    assert (root / image).read_bytes() == b"\x89PNG"
    for name, cause in (("sub/a.json", "exists"), ("../escape", "leads out"), ("b", "no file")):
        with pytest.raises(ValueError, match=cause):
            run.file(name).download(root)
    assert not (tmp_path / "escape").exists()
    with pytest.raises(ValueError, match="no table 't'; it has none"):
        run.table("t")
