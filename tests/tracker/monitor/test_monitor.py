import json
import math
import os
import subprocess
import sys
import time

import pytest

from tests.support.writing import WrittenRun
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding, Severity
from tracker.detectors.stale_gradients import StaleGradients
from tracker.logs.reader import LogReader
from tracker.monitor import Assessor, Monitor, published
from tracker.monitor.attempt_analysis import FAILED
from tracker.runners.probe import events
from tracker.runners.probe.durable_log import DurableLog
from tracker.runners.probe.log import Log
from tracker.runners.probe.variables import DETAIL_WANTED


def thinned_step(run, drifted=(), measured=True):
    run.steps += 1
    for rank, log in enumerate(run.ranks):
        digest = {"digest": run.checksums(run.steps, rank in drifted)["digest"]} if measured else {}
        log.write(events.StepEvent(step=run.steps, **digest))


def age(folder, seconds):
    for log in folder.logs():
        os.utime(log.path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize(
    ("seen", "code", "status"),
    [
        ([], 0, "finished"),
        ([], 3, "failed"),
        ([], -11, "failed"),
        ([], -9, "killed"),
        ([events.SignalEvent(number=15)], 1, "killed"),
        ([events.SignalEvent(number=10)], 1, "failed"),
        ([events.KillEvent(reason="finding")], -15, "killed"),
        ([events.KillEvent(reason="hang")], -15, "hung"),
    ],
)
def test_the_status_says_how_the_job_ended(data, seen, code, status):
    run = WrittenRun(data).step(2)
    for event in seen:
        run.supervisor.write(event)
    assessment = Monitor(run.end(code).folder).poll()
    assert (assessment.status, assessment.exit_code, assessment.steps) == (status, code, 2)


def test_a_run_whose_processes_are_gone_is_lost(data):
    folder = data.new_run()
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        Log(
            folder.path,
            events.ProcessEvent(role="rank", attempt=0, rank=0, world_size=1, pid=gone.pid),
        ).close()
    age(folder, 60)
    assert Monitor(folder).poll().status == "lost"


def test_silence_on_another_host_is_not_at_once_a_loss(data):
    folder = data.new_run()
    Log(folder.path, events.ProcessEvent(role="driver", host="elsewhere")).close()
    age(folder, 60)
    assert Monitor(folder).poll().status == "running"
    age(folder, 3600)
    assert Monitor(folder).poll().status == "lost"


def test_a_drift_that_lasts_is_one_finding_that_keeps_its_id(data):
    run = WrittenRun(data, ranks=3).step(4).step(drifted=[1])
    monitor = Monitor(run.folder, run.supervisor)
    (first,) = monitor.poll().findings
    assert (run.folder.path / DETAIL_WANTED).exists()
    run.step(500, drifted=[1]).end()
    (last,) = monitor.poll().findings
    assert (last.id, last.step, last.ranks, last.parameters) == (
        first.id,
        5,
        (1,),
        ("head.weight",),
    )


def test_a_drift_is_found_at_its_exact_step_when_only_detail_is_thinned(data, snapshot):
    run = WrittenRun(data, ranks=3).step(4)
    run.ranks[0].write(events.ThinnedEvent(step=5, every=4, what="detail", reason="disk"))
    monitor = Monitor(run.folder)
    for drifted in ((), [2], [2]):
        thinned_step(run, drifted)
    (early,) = monitor.poll().findings
    assessment = Monitor(run.step(drifted=[2]).end().folder).poll()
    (found,) = assessment.findings
    assert (early.id, early.step) == (found.id, 6)
    assert (found.step, found.ranks, found.parameters) == (6, (2,), ("head.weight",))
    assert (early.summary, assessment.coverage.not_checked) == snapshot


def test_a_drift_is_found_with_its_interval_when_steps_go_unmeasured(data, snapshot):
    run = WrittenRun(data, ranks=3).step(4)
    for _ in range(3):
        thinned_step(run, measured=False)
    (found,) = Monitor(run.step(drifted=[2]).end().folder).poll().findings
    assert (found.evidence["last_equal_step"], found.step) == (4, 8)
    assert found.summary == snapshot


def test_the_coverage_names_what_was_not_recorded(data, snapshot):
    run = WrittenRun(data, ranks=3).step(2)
    run.ranks[1].write(events.InstrumentFailedEvent(instrument="loss", reason="KeyError: 3"))
    run.ranks[0].write(events.GapEvent(events=2))
    run.end()
    os.unlink(run.ranks[2].path)
    with open(run.ranks[0].path, "a") as file:
        file.write("damage\n")
    coverage = Monitor(run.folder).poll().coverage
    assert (coverage.ranks_recorded, coverage.ranks_expected, coverage.steps_compared) == (2, 3, 2)
    assert coverage.not_checked == snapshot


@pytest.mark.parametrize(
    ("method", "broken"),
    [
        ("see_step", lambda self, step: 1 / 0),
        ("findings", lambda self, now: [Finding("undeclared", Severity.ERROR, "", "")]),
    ],
    ids=["raises", "reports an undeclared kind"],
)
def test_a_detector_that_fails_is_named_and_the_others_go_on(data, monkeypatch, method, broken):
    monkeypatch.setattr(StaleGradients, method, broken)
    assessment = Monitor(WrittenRun(data, ranks=3).step().step(drifted=[1]).end().folder).poll()
    assert [finding.kind for finding in assessment.findings] == ["replica_desync"]
    (gap,) = assessment.coverage.not_checked
    assert f"StaleGradients {FAILED}" in gap


def test_the_latest_word_on_a_run_wins_whichever_log_holds_it(data):
    run = WrittenRun(data, config={"lr": 1, "depth": 2})
    now = time.time()
    run.ranks[0].write(events.UpdateEvent(time=now + 2, config={"lr": 3}))
    run.ranks[1].write(events.UpdateEvent(time=now + 1, config={"lr": 2}, add_tags=["a"]))
    run.end().folder.edit(events.UpdateEvent(name="renamed", add_tags=["b"]))
    described = Assessor().assess(run.folder).description
    assert (described.name, described.tags) == ("renamed", ["a", "b"])
    assert list(described.config.items()) == [("lr", 3), ("depth", 2)]


@pytest.mark.parametrize("large", [0, published.LARGE])
def test_an_edit_holds_until_the_script_sets_the_same_thing(data, monkeypatch, large):
    monkeypatch.setattr(published, "LARGE", large)
    run = WrittenRun(data, "first", tags=["draft", "old"])
    run.folder.edit(
        events.UpdateEvent(
            name="edited", notes="mine", add_tags=["a", "b"], remove_tags=["draft", "old"]
        )
    )
    later = {"name": "second", "add_tags": ["draft"], "remove_tags": ["b"]}
    run.ranks[0].write(events.UpdateEvent(time=time.time() + 1, **later))
    run.end()
    for _ in ("from the logs", "as published"):
        described = Assessor().assess(run.folder).description
        assert (described.name, described.notes) == ("second", "mine")
        assert sorted(described.tags) == ["a", "draft"]


@pytest.mark.parametrize(("name", "expected"), [("train", "edited"), ("other", "other")])
def test_a_requeue_with_the_same_command_line_undoes_no_edit(data, name, expected):
    run = WrittenRun(data, "train", tags=["draft"]).end()
    run.folder.edit(events.UpdateEvent(name="edited", add_tags=["paper"], remove_tags=["draft"]))
    WrittenRun(data, name, run_id=run.id, tags=["draft"], time=time.time() + 1).end()
    described = Assessor().assess(run.folder).description
    assert (described.name, described.tags) == (expected, ["paper"])


def test_a_large_run_is_read_once_and_again_only_if_it_changes(data, monkeypatch):
    monkeypatch.setattr(published, "LARGE", 0)
    run = WrittenRun(data, ranks=3).step(3).step(drifted=[0]).end()
    first = Assessor().assess(run.folder)
    with monkeypatch.context() as unreadable:
        unreadable.delattr(LogReader, "read")
        assert Assessor().assess(run.folder) == first
    os.unlink(run.ranks[0].path)
    assert Assessor().assess(run.folder).findings == ()


def test_a_published_assessment_reads_back_whole_unless_it_is_of_an_older_shape(data, monkeypatch):
    monkeypatch.setattr(published, "LARGE", 0)
    run = WrittenRun(data, ranks=3).step(3).step(drifted=[0], loss=math.inf).end()
    first, path = Monitor(run.folder).poll(), run.folder.path / published.FILE
    assert first.final_loss == math.inf
    assert published.current(run.folder, run.folder.logs()) == first
    stored = json.loads(path.read_text())
    del stored["assessment"]["starts"]
    path.write_text(json.dumps(stored))
    assert published.current(run.folder, run.folder.logs()) is None


def test_the_assessment_of_a_script_that_exits_with_true_reads_back(data):
    run = WrittenRun(data).step()
    run.ranks[0].write(events.ExitEvent(code=True))
    first = Monitor(run.folder).poll()
    read_back = Assessment.from_json(json.loads(json.dumps(first.to_json())))
    assert read_back.members[0].exit_code == 1


def test_a_rebuild_keeps_a_warning_however_many_events_follow_it(data):
    run = WrittenRun(data).step().end(1)
    supervisor = Log(run.folder.path, events.ProcessEvent(role="supervisor"))
    supervisor.write(events.WarningEvent(message="a container, which cannot be reached."))
    for _ in range(10_001):
        supervisor.write(events.GapEvent(events=1))
    run.supervisor = supervisor
    run.start(2).step().end()
    gaps = Monitor(run.folder).poll().coverage.not_checked
    assert "a container, which cannot be reached." in gaps


def test_a_hang_that_is_found_while_the_log_is_full_is_kept(data, monkeypatch):
    folder, now = data.new_run(), time.time()
    supervisor = DurableLog(folder.path, events.ProcessEvent(role="supervisor"))
    supervisor.write(events.RunEvent(settings=events.RunSettings(hang_timeout=10)))
    Log(folder.path, events.ProcessEvent(role="rank", rank=0, attempt=0, world_size=1)).write(
        events.StepEvent(step=1)
    )
    monitor = Monitor(folder, supervisor)
    for later in range(0, 30, 2):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        with monkeypatch.context() as full:
            full.setattr(supervisor, "_put", lambda line: False)
            monitor.poll()
    supervisor.write(events.KillEvent(reason="hang"))
    supervisor.write(events.EndedEvent(code=-15))
    assert [finding.kind for finding in Monitor(folder).poll().findings] == ["hang"]
