import contextlib
import math
import sqlite3
from pathlib import Path

import pytest

VALUES = [0.1, 1 / 3, -2.5e-300, 1e308, math.nan, math.inf, -math.inf]
START = 1_700_000_000_000


@pytest.fixture(params=["mlruns", "mlflow.db"])
def store(request, tracker):
    return Path(request.param).absolute()


@pytest.fixture
def uri(store):
    return f"sqlite:///{store}" if store.suffix else store.as_uri()


@pytest.fixture
def client(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    return MlflowClient(uri)


def start(client, name, **options):
    known = client.get_experiment_by_name("vision")
    experiment = known.experiment_id if known else client.create_experiment("vision")
    return client.create_run(experiment, START, run_name=name, **options).info.run_id


def contents(path):
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


def test_a_store_imports_with_every_value_equal_and_is_left_as_it_was(tracker, client, store):
    run = start(client, "baseline", tags={"team": "ocr", "mlflow.note.content": "First try"})
    for step, value in enumerate(VALUES):
        client.log_metric(run, "train/loss", value, START + 250 * step, step)
    config = {"lr": 1e-05, "depth": 4, "shuffle": True, "version": "1.10", "data/name": "café"}
    for key, value in config.items():
        client.log_param(run, key, value)
    client.set_terminated(run, end_time=START + 5000)
    client.delete_run(start(client, "deleted"))
    before = contents(store)

    tracker("import", store)

    rows = tracker.rows("SELECT key, step, epoch_ms(time), value FROM metrics ORDER BY step")
    expected = [("train/loss", n, START + 250 * n, value) for n, value in enumerate(VALUES)]
    assert repr(rows) == repr(expected)
    assert tracker.configs() == {"baseline": config}
    assert tracker.rows("SELECT project, tags, notes, epoch_ms(started_at) FROM runs") == [
        ("vision", ["team=ocr"], "First try", START)
    ]
    assert contents(store) == before


def test_a_later_import_adds_only_what_was_logged_since(tracker, client, store, uri):
    run = start(client, "live")
    client.log_metric(run, "loss", 2, step=0)
    tracker("import", uri)
    before = tracker.files()
    assert [run["changed"] for run in tracker.imports(store.parent)] == [False]
    assert tracker.files() == before

    client.log_metric(run, "loss", 1, step=1)
    client.set_terminated(run, "FAILED")
    assert [(run["new"], run["changed"]) for run in tracker.imports(store)] == [(False, True)]
    assert tracker.metrics() == [("live", "loss", 0, "2.0"), ("live", "loss", 1, "1.0")]
    assert tracker.rows("SELECT status FROM runs") == [("failed",)]


def test_another_database_is_refused(tracker, snapshot):
    with contextlib.closing(sqlite3.connect("other.db")) as database:
        database.execute("CREATE TABLE runs (id)")
    assert tracker.refusal("import", "other.db") == snapshot


def test_the_address_of_a_server_is_refused_without_its_password(tracker, snapshot):
    message = tracker.refusal("import", "postgresql://me:hunter2@db.invalid/mlflow")
    assert message == snapshot
    assert "hunter2" not in message


def test_steps_that_are_missing_or_resumed_do_not_lie_on_each_other(
    tracker, client, store, snapshot
):
    run = start(client, "resumed")
    for time, (step, value) in enumerate([(1, 4), (2, 3), (3, 9), (4, math.nan), (3, 2)]):
        client.log_metric(run, "loss", value, START + time, step)
    for time, value in enumerate([7, 8]):
        client.log_metric(run, "accuracy", value, START + time)
    notes = tracker("import", store).stderr
    assert sorted(note.partition(", run ")[2] for note in notes.splitlines()) == snapshot
    assert [row[1:] for row in tracker.metrics()] == [
        *[("accuracy", 0, "7.0"), ("accuracy", 1, "8.0")],
        *[("loss", 1, "4.0"), ("loss", 2, "3.0"), ("loss", 3, "2.0")],
    ]


@pytest.mark.parametrize("store", ["mlflow.db"], indirect=True)
def test_a_folder_of_artifacts_leads_to_the_runs_in_the_database(tracker, client, store, snapshot):
    run, other = start(client, "real"), start(client, "without artifacts")
    client.log_metric(run, "loss", 0.5, step=1)
    client.log_metric(other, "loss", 0.25, step=1)
    client.log_text(run, "step,loss\n1,9\n", "history.csv")
    [artifact] = Path("mlruns").rglob("history.csv")

    assert [found["name"] for found in tracker.imports(artifact.parents[1])] == ["real"]
    for path in ("mlruns", artifact.parents[2], "."):
        assert len(tracker.imports(path)) == 2
    assert tracker.metrics() == [
        ("real", "loss", 1, "0.5"),
        ("without artifacts", "loss", 1, "0.25"),
    ]
    store.unlink()
    assert tracker.refusal("import", "mlruns").replace(str(store.parent), "HERE") == snapshot
