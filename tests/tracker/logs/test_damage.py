"""What becomes of a run whose logs are torn, damaged or partly zeros."""

import os
from pathlib import Path
from random import Random

import pytest

from tests.support.fuzzing import call_capped, mutated, rounds
from tests.support.history import synced
from tests.support.writing import WrittenRun
from tracker.logs.folder import RunFolder
from tracker.logs.reader import LogReader, all_events, writer_of
from tracker.monitor import Assessor, Monitor
from tracker.runners.probe.events import EndedEvent, GapEvent, ProcessEvent, UpdateEvent
from tracker.runners.probe.log import Log, encode
from tracker.store import Store

JOBS = Path(__file__).parents[1] / "detectors" / "jobs"


def zero(path, first, last=None):
    """Overwrites these lines, newlines included."""
    lines = Path(path).read_bytes().splitlines(keepends=True)
    lines[first:last] = [bytes(len(line)) for line in lines[first:last]]
    Path(path).write_bytes(b"".join(lines))


def read_damaged_logs(folder, rounds):
    events = [UpdateEvent(time=n + 1.0, config={"a": "x" * n * 7}) for n in range(40)]
    lines = list(map(encode, events))
    for seed in range(rounds):
        print(seed, flush=True)
        random = Random(seed)
        content = mutated(b"".join(lines), random) + b"\n"
        Path(folder, "a.jsonl").write_bytes(content)
        [log], reader, found = RunFolder(Path(folder)).logs(), LogReader(), []
        while reader.offset < log.size:
            found += reader.read(log, random.choice([1, 100, 1 << 20]))
        assert all(event in events for event in found)
        assert all(e in found for e, line in zip(events, lines, strict=True) if line in content)
        assert bool(reader.damaged) != {b"\n", *lines}.issuperset(
            line + b"\n" for line in content.split(b"\n")
        )


@rounds(200, 5000)
def test_every_intact_record_is_read_none_is_invented_and_damage_is_counted(tmp_path, rounds):
    call_capped(read_damaged_logs, str(tmp_path), rounds, seconds=120)


def read_past_zeros(folder, size):
    with Path(folder, "a.jsonl").open("wb") as file:
        file.write(encode(GapEvent(time=1, events=1)))
        file.seek(size)
        file.write(encode(GapEvent(time=2, events=1)))
    [log], reader = RunFolder(Path(folder)).logs(), LogReader()
    assert [event.time for event in all_events(log, reader)] == [1, 2]
    assert reader.damaged and reader.offset == log.size


# The first ends where the reader stops looking for a newline.
@pytest.mark.parametrize(
    "size", [(65 << 20) - 4, pytest.param(2100 << 20, marks=pytest.mark.heavy)]
)
def test_a_run_of_zeros_of_any_length_is_passed_in_bounded_memory(tmp_path, size):
    call_capped(read_past_zeros, str(tmp_path), size, seconds=300)


def test_a_torn_end_is_reported_once_the_run_is_over(data):
    run = WrittenRun(data).step(2)
    with open(run.ranks[1].path, "ab") as file:
        file.write(b'{"crc":"12')
    monitor = Monitor(run.folder)
    assert monitor.poll().coverage.not_checked == []
    run.ranks[1].close()
    run.supervisor.write(EndedEvent(code=-9))
    assert monitor.poll().coverage.not_checked == ["1 damaged line in the logs."]


def test_a_damaged_edit_is_reported_and_the_others_stand(data):
    folder = WrittenRun(data, "first").step().end().folder
    folder.edit(UpdateEvent(name="lost"))
    [edit] = (log for log in folder.logs() if log.is_edit)
    edit.path.write_bytes(edit.path.read_bytes().replace(b"lost", b"lust"))
    folder.edit(UpdateEvent(add_tags=["kept"]))
    run = Assessor().assess(folder)
    assert (run.description.name, run.description.tags) == ("first", ["kept"])
    assert run.coverage.not_checked == ["1 damaged line in edits of the name, tags or note."]


def test_logs_without_their_first_line_keep_their_rank_and_their_findings(data):
    run = WrittenRun(data, "named", ranks=3).step(3).step(2, drifted=[1]).end()
    for log in (run.supervisor, run.ranks[1]):
        zero(log.path, 0, 1)
    store = synced(Store(data))
    found = store.assessment(run.id)
    assert (found.description.name, found.status) == ("named", "finished")
    assert [(f.severity, f.step, f.ranks) for f in found.findings] == [("error", 4, (1,))]
    assert found.coverage.not_checked == ["2 damaged lines in the logs."]
    assert store.ask("SELECT count(*) FROM steps WHERE rank = 1").rows == [(5,)]


def test_a_rank_that_could_be_either_of_two_is_not_guessed(data):
    run = WrittenRun(data, ranks=3).step(2).end()
    for log in run.ranks[1:]:
        zero(log.path, 0, 1)
    assert [one.rank for one in map(writer_of, run.folder.logs()) if one] == [0, None]
    gaps = Monitor(run.folder).poll().coverage.not_checked
    assert "ranks 1-2, from which nothing was recorded." in gaps


@pytest.mark.parametrize(("step", "severity"), [(2, "error"), (5, "info"), (8, "error")])
def test_only_a_drift_that_begins_where_steps_are_lost_is_doubted(data, step, severity):
    run = WrittenRun(data, ranks=3).step(4).step(5, drifted=[1]).end()
    zero(run.ranks[0].path, 2 + step, 3 + step)
    [found] = Monitor(run.folder).poll().findings
    assert (found.severity, found.step) == (severity, 5)
    assert ("rank 0 is damaged after step 4" in found.summary) == (severity == "info")


@pytest.mark.heavy
@pytest.mark.parametrize(
    "job",
    [
        *("replicas.zero_by_hand", "replicas.split_by_hand", "replicas.federated_rounds"),
        *("updates.frozen_then_unfrozen", "updates.warm_up_and_a_group_at_rate_zero"),
        "checkpoints.initial_and_trained_saved",
    ],
)
def test_no_damage_to_a_healthy_job_raises_an_alarm(record, job):
    script, function = job.split(".")
    folder = record(JOBS / f"{script}.py", function, ranks=2).folder
    for log in (log for log in folder.logs() if log.name.startswith("rank-")):
        content = log.path.read_bytes()
        for first in range(content.count(b"\n")):
            for last in (first + 1, first + 5, None):
                zero(log.path, first, last)
                run = Monitor(folder).poll()
                alarms = [f.summary for f in run.findings if f.is_alarm and f.kind != "straggler"]
                assert alarms == [], (first, last)
                assert "1 damaged line in the logs." in run.coverage.not_checked
                log.path.write_bytes(content)


def test_a_record_over_the_limit_leaves_a_gap_and_one_warning(data, capfd):
    folder = data.new_run()
    log = Log(folder.path, ProcessEvent(role="rank"))
    for text in ["x" * (64 << 20)] * 2 + ["small"]:
        log.write(UpdateEvent(notes=text))
    log.close()
    assert [e.TYPE for e in all_events(folder.logs()[0])] == ["process", "gap", "gap", "update"]
    assert capfd.readouterr().err.count("over the limit of 64 MiB") == 1
    assert os.path.getsize(log.path) < 1000
