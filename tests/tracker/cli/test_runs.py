import json
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from tests.support.writing import WrittenRun


def listed(cli, *options):
    return [run["name"] for run in json.loads(cli.here("runs", "--json", *options).stdout)]


def test_json_gives_each_run_newest_first(cli, data):
    failed = WrittenRun(data, "first", ranks=3).step(2, loss=float("inf")).end(1)
    live = WrittenRun(data, "second").step(5)
    runs = json.loads(cli("runs", "--json").stdout, parse_constant=pytest.fail)
    assert [[run[key] for key in ("id", "name", "world_size", "steps")] for run in runs] == [
        [live.id, "second", 2, 5],
        [failed.id, "first", 3, 2],
    ]
    assert [run["status"] for run in runs] == ["running", "failed"]
    assert runs[1]["final_loss"] == "Infinity"
    assert datetime.fromisoformat(runs[1]["started_at"]).utcoffset() == timedelta(0)


def test_filters_narrow_the_list(cli, data):
    WrittenRun(data, "vit[1]", project="vision", tags=["a", "b"]).end()
    WrittenRun(data, "vit-2", project="vision", group="sweep", tags=["a"]).end(1)
    WrittenRun(data, "gpt", project="text").end()
    WrittenRun(data, "old", archived=True).end()
    assert listed(cli) == ["gpt", "vit-2", "vit[1]"]
    assert listed(cli, "--all", "-n", "2") == ["old", "gpt"]
    assert listed(cli, "--name", "vit*") == listed(cli, "--project", "vision")
    assert listed(cli, "--name", "vit[1]") == listed(cli, "--tag", "a", "--tag", "b") == ["vit[1]"]
    assert listed(cli, "--group", "sweep") == listed(cli, "--status", "failed") == ["vit-2"]
    assert "--all includes archived" in cli.here("runs", "--name", "old").stdout
    assert "finished" in cli.here("runs", "--status", "done", code=2).stderr


def test_the_table_has_a_line_per_run_with_its_findings(cli, data):
    run = WrittenRun(data, "two\nlines\x1b[2J", ranks=3).step(2).step(3, drifted=[1]).end()
    header, line = cli.here("runs").stdout.splitlines()
    assert line.split()[:3] == [run.id, "two\\nlines\\x1b[2J", "finished"]
    assert line[header.index("FINDINGS") :] == "1 error"


def test_columns_line_up_after_wide_characters(cli, data):
    WrittenRun(data, "名前名前").end()
    WrittenRun(data, "eighteig").end()
    _, narrow, wide = cli.here("runs").stdout.splitlines()
    assert narrow.index("finished") == wide.index("finished") + 4


def test_without_runs_it_says_how_to_record_one_and_makes_no_folder(cli, data):
    assert "tracker run -- COMMAND" in cli.here("runs").stdout
    assert listed(cli) == []
    assert cli.here("rebuild").stdout == "Rebuilt 0 runs from the logs.\n"
    assert str(data.path) in cli.here("show", "latest", code=2).stderr
    assert not data.path.exists()


def test_listing_local_runs_does_not_load_the_shared_history(cli, data):
    WrittenRun(data).step().end()
    command = [sys.executable, "-X", "importtime", "-m", "tracker", "runs"]
    imported = subprocess.run(command, env=cli.env, capture_output=True, text=True, check=True)
    assert "tracker.store" in imported.stderr
    assert "tracker.history" not in imported.stderr
