import csv
import math
from pathlib import Path

import duckdb
import pandas
import pytest

from tests.support.writing import WrittenRun
from tracker.runners.probe.events import ConsoleEvent, MetricsEvent

VALUES = {"a": 1 / 3, "b": -2.345, "c": math.nan, "d": -math.inf, 'é,"\nf': 1e-300, "=1+1": 1234.0}
FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\t=1+1", "\r=1+1", "  =1+1"]


@pytest.fixture
def run(tracker):
    run = WrittenRun(tracker.data, "=name", ranks=1).step(2)
    run.ranks[0].write(MetricsEvent(step=7, values=VALUES))
    run.ranks[0].write(ConsoleEvent(stream="stdout", lines=FORMULAS))
    return run.end()


def column(path, name):
    with open(path, encoding="utf-8", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def test_parquet_files_hold_every_view_as_the_store_does(tracker, run):
    tracker("export")
    for view in tracker.store.views():
        exported = duckdb.connect().execute(f"FROM 'tracker-export/{view.name}.parquet'").fetchall()
        assert sorted(map(repr, exported)) == sorted(map(repr, tracker.rows(f"FROM {view.name}")))
    assert pandas.read_parquet("tracker-export/steps.parquet").loss.tolist() == [1, 0.5]


def test_text_that_a_spreadsheet_would_run_stays_text_and_numbers_stay_numbers(tracker, run):
    tracker("export", "--format", "csv", "-o", "out")
    assert column("out/console.csv", "line") == [f"'{formula}" for formula in FORMULAS]
    assert column("out/runs.csv", "name") == ["'=name"]
    metrics = pandas.read_csv("out/metrics.csv").set_index("key")
    assert metrics.value[["b", "d", "'=1+1"]].tolist() == [-2.345, -float("inf"), 1234]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_exported_metrics_import_again_with_their_names_and_values(tracker, colleague, run, format):
    tracker("export", "--format", format, "-o", "it's here")
    colleague("import", "it's here")
    assert colleague.metrics() == tracker.metrics()
    assert len(colleague.metrics()) == len(VALUES)


def test_a_single_file_holds_one_view_of_the_named_runs(tracker, run):
    WrittenRun(tracker.data, "other").step(5).end()
    tracker("export", run.id, "-o", "steps.csv")
    tracker("export", run.id, "-o", "a.csv")
    tracker("export", "-o", "b.csv", "--view", "runs")
    assert column("steps.csv", "step") == ["1", "2"]
    assert column("a.csv", "step") == ["7"] * len(VALUES)
    assert sorted(column("b.csv", "name")) == ["'=name", "other"]
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "b.csv", "steps.csv"]


def test_a_file_is_replaced_only_when_forced(tracker, run):
    Path("tracker-export.zip").write_text("mine")
    assert "--force" in tracker.refusal("export", "-o", "tracker-export.zip")
    assert "tracker-export-2.zip" in tracker("export", "--format", "archive").stdout
    assert Path("tracker-export.zip").read_text() == "mine"
    tracker("export", "-o", "tracker-export.zip", "--force")
    assert Path("tracker-export.zip").read_bytes().startswith(b"PK")


def test_a_request_that_cannot_be_met_gets_one_sentence_and_writes_nothing(tracker, run, snapshot):
    Path("file").touch()
    requests = [
        "--view runs -o a.zip",
        "--view runs --view steps -o a.csv",
        "--format csv -o a.zip",
        "-o a.xlsx",
        "-o file/a.csv",
    ]
    assert {line: tracker.refusal("export", *line.split()) for line in requests} == snapshot
    assert "nobody" in tracker.refusal("export", "nobody")
    assert "checksums" in tracker.refusal("export", "--view", "nothing")
    assert list(Path().iterdir()) == [Path("file")]


def test_an_empty_store_has_nothing_to_export(tracker):
    assert str(tracker.data.path) in tracker.refusal("export")
