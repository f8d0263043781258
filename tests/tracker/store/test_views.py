import json
import math
import socket
from array import array
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from tests.support.history import contents, log_of_every_kind, synced
from tests.support.writing import NAMES, WrittenRun, digests_at
from tracker.analysis.findings import Finding, Severity
from tracker.logs.reader import all_events
from tracker.monitor import Assessor
from tracker.runners.probe.events import (
    MetricsEvent,
    ParameterRow,
    ParametersEvent,
    RenamedEvent,
    StepEvent,
)
from tracker.runners.probe.log import line_of, pack
from tracker.runners.probe.norm_codes import pack_norms
from tracker.store import Store, schema
from tracker.store.loader import Loader
from tracker.store.views import VIEWS

# Users' scripts rest on these: a view may gain columns and never lose one.
PROMISED = {
    "runs": "name project status started_at world_size config",
    "ranks": "attempt rank host pid exit_code",
    "steps": "attempt rank step job_step time loss grad_norm overflow lr",
    "checksums": "attempt rank step model parameter digest norm",
    "metrics": "attempt rank step train_step key value",
    "collectives": "attempt rank step process_group seq op",
    "findings": "attempt kind severity step ranks parameters summary",
    "events": "attempt rank time type",
}


def rows(store, query):
    return store.ask(query).rows


@pytest.mark.parametrize("view", PROMISED)
def test_a_promised_view_has_its_columns_after_run_id(history, view):
    first, *rest = history.ask(f"FROM {view} LIMIT 0").columns
    assert first == "run_id" and set(PROMISED[view].split()) <= set(rest)


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view.name)
def test_a_view_has_the_types_that_it_documents(history, view):
    described = [row[:2] for row in rows(history, f"DESCRIBE {view.name}")]
    assert described == [(column.name, column.type) for column in view.columns]


def test_show_tables_lists_the_views_and_nothing_internal(history):
    assert {name for (name,) in rows(history, "SHOW TABLES")} == {view.name for view in VIEWS}


def test_a_run_and_its_ranks_are_described(history):
    [run] = history.rows("FROM runs WHERE name = 'short'")
    assert (run["project"], run["status"], run["world_size"]) == ("digits", "finished", 2)
    assert (run["steps"], run["exit_code"]) == (4, 0)
    assert json.loads(run["config"]) == {"lr": 0.1, "seed": 1}
    query = "SELECT attempt, rank, host, pid, exit_code FROM ranks WHERE run_id = 'scaled'"
    assert sorted(rows(history, query)) == [
        (0, rank, socket.gethostname(), 5_000_000 + rank, 0) for rank in range(2)
    ]


def test_steps_count_from_one_and_checksums_from_zero(history):
    of_rank = "WHERE run_id = 'short' AND rank = 1 ORDER BY ALL"
    assert rows(history, f"SELECT step, loss, lr, overflow FROM steps {of_rank}") == [
        (step, 1 / step, 0.1, None) for step in range(1, 5)
    ]
    assert rows(history, f"SELECT step, parameter, digest, norm FROM checksums {of_rank}") == [
        (step, name, f"{digest:016x}", step + 0.5)
        for step in range(5)
        for name, digest in sorted(zip(NAMES, digests_at(step, 3), strict=True))
    ]


def test_what_a_script_logs_prints_and_saves_is_there_by_rank(history):
    def of_rank_1(columns, view):
        return rows(history, f"SELECT {columns} FROM {view} AND rank = 1 ORDER BY ALL")

    joined = "metrics JOIN steps USING (run_id, attempt, rank) WHERE train_step = steps.step"
    assert of_rank_1("metrics.step, value, loss", f"{joined} AND key = 'accuracy'") == [
        (20, 0.25, 0.5),
        (40, 0.5, 0.25),
    ]
    assert of_rank_1("number, line", "console WHERE number > 2") == [
        (3, "UserWarning: slow"),
        (4, "rank 1"),
    ]
    assert of_rank_1("data->>'text'", "media WHERE step = 20") == [("héllo",)]
    assert of_rank_1("DISTINCT value", "system WHERE key = 'memory_bytes'") == [(2 << 30,)]
    assert of_rank_1("process_group, seq, op", "collectives WHERE step = 4") == [
        ("0", 4, "all_reduce")
    ]
    assert rows(history, "SELECT rank, step, path, bytes FROM checkpoints WHERE step = 2") == [
        (0, 2, "/out/last.pt", 4096)
    ]


def test_findings_layout_and_coverage_are_rows(history):
    def of_drifted(columns, view):
        return rows(history, f"SELECT {columns} FROM {view} WHERE run_id = 'drifted' ORDER BY ALL")

    assert of_drifted("attempt, kind, severity, step, ranks, parameters", "findings") == [
        (0, "replica_desync", "error", 3, [2], ["head.weight"])
    ]
    assert of_drifted("layout, errors", "runs") == [("dp3", 1)]
    assert of_drifted("parameter, role, groups, reason <> ''", "layout") == [
        (name, "copy", [[0, 1, 2]], True) for name in sorted(NAMES)
    ]
    assert of_drifted("ranks_expected, ranks_recorded, parameters_compared", "coverage") == [
        (3, 3, 3)
    ]


def test_every_event_has_a_row_with_its_time_in_utc(history):
    logged = [event for log in history.data.run("short").logs() for event in all_events(log)]
    stored = rows(history, "SELECT time, type FROM events WHERE run_id = 'short'")
    assert sorted(stored) == sorted(
        (datetime.fromtimestamp(event.time, UTC).replace(tzinfo=None), event.TYPE)
        for event in logged
    )
    query = "SELECT DISTINCT json_keys(data) FROM events WHERE type = 'saved'"
    assert rows(history, query) == [(["path", "step", "bytes"],)]


def test_events_and_media_show_their_json_as_the_log_holds_it(data, store):
    lines = {
        "from_the_future": {"count": 1, "share": 1.0, "loss": "NaN", "nested": {"a": [None]}},
        "cost": {"step": 1, "seconds": 2, "instruments": {}, "kernel": "c", "new": 2**63},
    }
    histogram = {"edges": [0, 0.5], "counts": [3], "new": True}
    with open(WrittenRun(data, ranks=1).ranks[0].path, "ab") as log:
        for kind, fields in lines.items():
            log.write(line_of({"type": kind, "time": 1.0, **fields}))
        log.write(
            line_of({"type": "media", "time": 1, "key": "k", "kind": "histogram", **histogram})
        )
    stored = dict(
        rows(synced(store), "SELECT type, data FROM events UNION SELECT key, data FROM media")
    )
    for kind, fields in (lines | {"k": histogram}).items():
        assert stored[kind] == json.dumps(fields, separators=(",", ":"))


def test_every_value_that_an_event_gives_has_a_column(data, store, monkeypatch):
    """DuckDB drops a misspelt one without a word."""
    add, given = Loader.add, set()

    def spy(loader, table, row):
        given.update((table.name, column) for column in row if table in schema.EVENT_TABLES)
        add(loader, table, row)

    monkeypatch.setattr(Loader, "add", spy)
    measured = {"phases": [1] * 6, "grad_norms": pack_norms([1.0] * 3)}
    run = log_of_every_kind(WrittenRun(data).step(losses={0: 1.0}, **measured))
    run.ranks[0].write(RenamedEvent(path="/out/last.pt", step=1, to="/out/best.pt"))
    synced(store)
    declared = {(table.name, column) for table in schema.EVENT_TABLES for column in table.types}
    timeless = ("collectives", "parameter_tables", "phases", "norm_lists")
    assert given - declared == {(table, "time") for table in timeless}
    assert {table for table, _ in given} == {table.name for table in schema.EVENT_TABLES}


@pytest.mark.parametrize("sealed", [False, True])
def test_extreme_values_come_back_exactly(data, store, request, sealed):
    if sealed:
        request.getfixturevalue("sealing")
    run, losses = WrittenRun(data, ranks=1), [1e-320, math.nan, math.inf, -math.inf, 0.1 + 0.2]
    digests, norms = array("Q", [2**64 - 1, 0, 2**63]), array("f", [math.nan, math.inf, 1e-45])
    for loss in losses:
        run.step(loss=loss, digests=pack(digests), norms=pack(norms))
        run.ranks[0].write(MetricsEvent(step=run.steps, values={"it's \ud800\0": loss}))
    synced(store)
    expected = repr([(loss,) for loss in losses])
    assert repr(rows(store, "SELECT loss FROM steps ORDER BY step")) == expected
    assert repr(rows(store, "SELECT value FROM metrics ORDER BY step")) == expected
    assert rows(store, "SELECT step, key FROM metrics WHERE value = 'nan'") == [
        (2, "it's \ufffd\0")
    ]
    assert repr(
        rows(store, "SELECT digest, norm FROM checksums WHERE step = 1 ORDER BY 1")
    ) == repr([("0" * 16, math.inf), ("8" + "0" * 15, norms[2]), ("f" * 16, math.nan)])


def test_a_thinned_step_keeps_its_loss_and_its_model_checksum(data, store):
    WrittenRun(data, ranks=1).ranks[0].write(StepEvent(step=1, loss=2.0, digest="a" * 16))
    synced(store)
    joined = "SELECT step, loss, digest FROM steps JOIN model_checksums USING (step)"
    assert rows(store, joined) == [(1, 2.0, "a" * 16)]
    assert rows(store, "SELECT DISTINCT step FROM checksums") == [(0,)]


def test_checksums_follow_a_change_of_parameters(data, store):
    run = WrittenRun(data, ranks=1).step()
    synced(store)
    run.names = ("head.bias", "adapter.weight")
    table = [ParameterRow(model="Net", name=n, shape=[2], dtype="float16") for n in run.names]
    run.ranks[0].write(ParametersEvent(rows=table))
    run.step()
    synced(store)
    names = "SELECT list(parameter ORDER BY parameter) FROM checksums GROUP BY step ORDER BY step"
    assert rows(store, names)[1:] == [(sorted(NAMES),), (sorted(run.names),)]
    assert rows(store, "SELECT dtype FROM parameters WHERE parameter = 'head.bias'") == [
        ("float16",)
    ]


def test_without_a_data_folder_every_view_is_empty_and_none_is_made(data, store):
    assert contents(synced(store)) == {view.name: [] for view in VIEWS}
    assert not data.path.exists()


def test_evidence_that_only_pythons_json_can_write_is_stored(data):
    """One run's finding must not stop the sync of all."""
    folder = WrittenRun(data).step(2).end()
    evidence = {"by_rank": {None: np.float64(2)}}
    found = Finding("replica_desync", Severity.ERROR, "", "", evidence=evidence)
    run = replace(Assessor().assess(data.run(folder.id)), findings=(found,))
    store = synced(Store(data, assessor=Assessor(lambda _: run)))
    assert rows(store, "SELECT evidence->>'$.by_rank.null' FROM findings") == [("2.0",)]
