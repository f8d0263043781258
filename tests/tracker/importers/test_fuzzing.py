"""Whatever a source holds, it is imported and can be shown, or it is refused and leaves nothing."""

import io
import json
import shutil
import sqlite3
import struct
import zipfile
from pathlib import Path
from random import Random

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.desk import Desk
from tests.support.fuzzing import call_capped, capped, mutated, rounds
from tests.support.history import log_of_every_kind
from tests.support.writing import WrittenRun
from tracker.errors import UsageError
from tracker.exporters.archive import MANIFEST
from tracker.importers import limits, tfevents
from tracker.importers.discovery import find
from tracker.importers.importer import import_sources
from tracker.importers.source_run import Options
from tracker.logs.folder import DataFolder
from tracker.monitor import Assessor
from tracker.render import terminal
from tracker.runners.probe.events import RunSettings, UpdateEvent
from tracker.runners.probe.log import line_of
from tracker.store.assessment_rows import AssessmentRows

ROWS = [{"step": n, "time": 1.7e9 + n, "loss": 1 / n, "eval": {"by": "a"}} for n in (1, 2, 3)]
CSV = b"step,date,loss,note\n1,2024-03-25 10:00,0.5,a\n2,2024-03-26 10:00,0.25,b\n"
MLFLOW = """
CREATE TABLE experiments AS SELECT 1 AS experiment_id, 'e' AS name;
CREATE TABLE runs AS SELECT 'a' AS run_uuid, 'r' AS name, 1 AS experiment_id, 'FAILED' AS status,
    1700000000000 AS start_time, NULL AS end_time, 'active' AS lifecycle_stage;
CREATE TABLE params AS SELECT 'a' AS run_uuid, 'lr' AS key, '0.1' AS value;
CREATE TABLE tags AS SELECT * FROM params;
CREATE TABLE metrics AS SELECT *, 0 AS is_nan, 1 AS step, 1700000000000 AS timestamp FROM params;
"""
DEEP = json.loads("[" * 400 + "]" * 400)
STRANGERS = [None, True, -1, 10**12, 10**400, 1e300, "", "NaN", "text", [], [1], {"a": 1}, DEEP]


def framed(record):
    length = struct.pack("<Q", len(record))
    return b"".join(p + struct.pack("<I", tfevents._checksum(p)) for p in (length, record))


def tensorboard_event():
    event = tfevents.parse("Event", b"")
    event.wall_time, event.step = 1.7e9, 1
    add = event.summary.values.add
    add(tag=b"loss", simple_value=0.5)
    add(tag=b"spread", histogram={"min": 0, "max": 2, "limits": [1, 2], "counts": [3, 4]})
    for plugin, tensor in {
        b"scalars": {"dtype": 2, "content": struct.pack("<d", 0.5)},
        b"histograms": {"dtype": 2, "doubles": [0, 1, 2]},
        b"text": {"dtype": 7, "strings": [b"words"]},
    }.items():
        add(tag=plugin, tensor=tensor, metadata={"plugin": {"name": plugin}})
    return event.SerializeToString()


def recorded_logs(folder):
    described = {"tags": ["a"], "notes": "n", "config": {"a": 1}, "command": ["python"]}
    run = WrittenRun(DataFolder(folder), settings=RunSettings(silence=[]), **described)
    log_of_every_kind(run.step(2).step(drifted=[1])).end().folder.edit(
        UpdateEvent(name="b", add_tags=["b"])
    )
    # Without what differs from one machine to the next, so that a seed always does the same.
    same = {"time": 1.7e9, "host": "h", "pid": 5_000_000}
    lines = [map(json.loads, log.path.read_bytes().splitlines()) for log in run.folder.logs()]
    logs = [[{k: same.get(k, e[k]) for k in e if k != "crc"} for e in log] for log in lines]
    return {f"{events[0]['role']}-{n}": events for n, events in enumerate(logs)}


def archive_of(logs):
    file = io.BytesIO()
    members = {f"runs/a/{name}.jsonl": b"".join(map(line_of, logs[name])) for name in logs}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in {MANIFEST: '{"format": 1, "modified": {}}', **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def samples(folder):
    """Each source's files. The first is the one to name."""
    table, database = io.BytesIO(), sqlite3.connect(":memory:")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), table)
    database.executescript(f"PRAGMA page_size = 512; {MLFLOW}")
    return [
        {"metrics.csv": CSV, "hparams.yaml": b"lr: &a 0.1\nsize: !!python/tuple [1, *a]\n"},
        {"a.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode()},
        {"a.json": json.dumps(ROWS).encode()},
        {"a.parquet": table.getvalue()},
        {"events.out.tfevents.1": framed(tensorboard_event()) * 2},
        {"mlflow.db": database.serialize()},
        {
            "1/a/meta.yaml": b"run_id: a\nrun_name: r\nstatus: 4\nstart_time: 1700000000000\n",
            "1/a/metrics/loss": b"1700000000000 0.5 1\n1700000001000 0.25 2\n",
            "1/a/params/lr": b"0.1",
        },
        {"a.zip": archive_of(recorded_logs(folder))},
    ]


def is_imported(files, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    data = DataFolder(folder / "data")
    try:
        sources = find(folder / next(iter(files)).partition("/")[0], data.path)
    except UsageError:
        return False
    outcome = import_sources(sources, data, Options(), advance=lambda _: None)
    assert [run.id for run in data.runs()] == sorted({run.run_id for run in outcome.runs})
    for run in data.runs():
        assessment = Assessor().assess(run)
        assert list(AssessmentRows(assessment).rows()) and terminal.summary_text(assessment)
        assert all(map(terminal.finding_text, assessment.findings))
    return bool(outcome.runs)


def import_damaged_files(folder, rounds):
    folder = Path(folder)
    for sample in samples(folder / "recorded"):
        assert is_imported(sample, folder / "case"), list(sample)
        for seed in range(rounds):
            random = Random(seed)
            name = random.choice(list(sample))
            print(name, seed, flush=True)
            content = mutated(sample[name], random)
            if "tfevents" in name and seed % 2:  # damage that its checksum does not catch
                content = framed(mutated(tensorboard_event(), random))
            is_imported(sample | {name: content}, folder / "case")


def import_strange_events(folder, rounds):
    folder, taken = Path(folder), 0
    logs = recorded_logs(folder / "recorded")
    places = {
        (name[:4], event["type"], key): (name, index, key)
        for name, events in logs.items()
        for index, event in enumerate(events)
        for key in event
    }
    for seed in range(rounds):
        random = Random(seed)
        (name, index, key), value = random.choice(list(places.values())), random.choice(STRANGERS)
        events = [*logs[name]]
        events[index] = events[index] | {key: value}
        print(seed, name, logs[name][index]["type"], key, str(value)[:20], flush=True)
        if is_imported({"a.zip": archive_of(logs | {name: events})}, folder / "case"):
            taken += 1
            if taken % 40 == 0:  # the store takes a hundred times as long
                for command in (["runs"], ["show", "a"], ["status", "a"], ["layout", "a"]):
                    assert Desk(folder / "case" / "data")(*command).stderr == ""
    assert 0 < taken < rounds


@rounds(10, 400)
def test_a_damaged_source_is_imported_or_refused(tmp_path, rounds):
    call_capped(import_damaged_files, str(tmp_path), rounds, seconds=60 + rounds)


@rounds(40, 1000)
def test_an_archive_with_a_value_of_the_wrong_kind_is_imported_or_refused(tmp_path, rounds):
    call_capped(import_strange_events, str(tmp_path), rounds, seconds=60 + rounds)


def write_oversized(folder):
    """Files that take little room and stand for much."""
    process = {"type": "process", "time": 1, "role": "rank", "host": "h", "pid": 1, "rank": 0}
    deep = {"type": "run", "time": 1, "config": {"a": DEEP}}
    (folder / "deep.zip").write_bytes(archive_of({"a": [process, deep]}))
    (folder / "ranks.zip").write_bytes(archive_of({"a": [process | {"world_size": 10**12}]}))
    with zipfile.ZipFile(folder / "line.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr(MANIFEST, '{"format": 1, "modified": {}}')
        file.writestr("runs/a/a.jsonl", bytes((64 << 20) + 1) + b"\n")
    with zipfile.ZipFile(folder / "huge.zip", "w") as file:
        file.writestr(MANIFEST, '{"format": 1, "modified": {}}')
        file.writestr("runs/a/a.jsonl", b"")
        file.filelist[-1].file_size = 257 << 30
    for name, size in [("huge.csv", 3 << 30), ("line.csv", 900 << 20)]:
        with (folder / name).open("wb") as file:
            file.write(b"step,loss\n")
            file.truncate(size)
    (folder / "rows.csv").write_text("step,loss\n" + "1,2\n" * (limits.TABLE_ROWS + 1))
    (folder / "rows.jsonl").write_text('{"a":1}\n' * (limits.TABLE_ROWS + 1))
    (folder / "deep.jsonl").write_text('{"a":' * 33 + "1" + "}" * 33 + "\n")
    (folder / "keys.csv").write_text(
        "step,key,value\n" + "".join(f"1,k{n},1\n" for n in range(100_001))
    )
    text = pyarrow.DictionaryArray.from_arrays([0] * 100_000, ["x" * 100_000])
    pyarrow.parquet.write_table(
        pyarrow.table({"a": text}), folder / "long.parquet", store_schema=False
    )


@pytest.mark.heavy
def test_a_source_over_a_limit_gets_one_line_under_a_cap_on_memory_and_time(cli, data, snapshot):
    write_oversized(cli.cwd)
    names = sorted(path.name for path in cli.cwd.glob("*.*"))
    assert {name: cli("import", name, code=2, **capped(10)).stderr for name in names} == snapshot
    assert not data.runs()
