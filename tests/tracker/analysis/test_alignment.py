"""Ranks that take no steps, or stop taking them, hold up no detector and lose none of their own."""

import os
import time

import pytest

from tests.support.writing import NAMES, WrittenRun
from tracker.analysis.alignment import STOPPED_S
from tracker.analysis.state import LATE_S
from tracker.monitor import Monitor
from tracker.runners.probe import events
from tracker.runners.probe.log import Log


def rows(model, **more):
    return [
        events.ParameterRow(model=model, name=name, shape=[4], dtype="float32", **more)
        for name in NAMES
    ]


def beside_a_fourth_rank(data, declared=(0, 1, 2), **identity):
    """Three ranks that train, and the log of one more."""
    run = WrittenRun(data, ranks=0)
    logs = [
        Log(
            run.folder.path,
            events.ProcessEvent(role="rank", attempt=0, rank=rank, world_size=4, **own),
        )
        for rank, own in enumerate([{}, {}, {}, identity])
    ]
    run.ranks, trained = logs[:3], rows("Net", optimizer=0, group=0, ddp=0)
    for log in run.ranks:
        log.write(events.ParametersEvent(rows=trained, groups=[list(declared)]))
        log.write(events.BaselineEvent(**run.checksums(0)))
    return run, logs[3]


def begin(run, log):
    log.write(events.ParametersEvent(rows=rows("Critic")))
    log.write(events.BaselineEvent(**run.checksums(0)))


def found(monitor):
    return [(finding.kind, finding.step, finding.ranks) for finding in monitor.poll().findings]


@pytest.mark.parametrize("has_log", [True, False])
def test_a_rank_that_takes_no_steps_is_not_waited_for(data, has_log):
    run, idle = beside_a_fourth_rank(data)
    if not has_log:
        os.unlink(idle.path)
    run.step(3).step(drifted=[1])
    assert found(Monitor(run.folder)) == [("replica_desync", 4, (1,))]


@pytest.mark.parametrize("why", [{"declared": range(4)}, {"host": "elsewhere"}])
def test_a_rank_whose_steps_may_be_on_their_way_is_waited_for_a_while(data, why):
    run, _ = beside_a_fourth_rank(data, **why)
    monitor = Monitor(run.step(3).step(drifted=[1]).folder)
    assert found(monitor) == []
    run.step(drifted=[1], time=time.time() + LATE_S + 1)
    assert found(monitor) == [("replica_desync", 4, (1,))]


def test_a_rank_that_has_stopped_stepping_is_not_waited_for(data):
    run, stopped = beside_a_fourth_rank(data)
    begin(run, stopped)
    stopped.write(events.StepEvent(**run.checksums(1)))
    monitor = Monitor(run.step(30).step(drifted=[1]).folder)
    assert found(monitor) == []
    stopped.write(events.HeartbeatEvent(step=2, progress=9, time=time.time() + STOPPED_S + 1))
    assert found(monitor) == [("replica_desync", 31, (1,))]


def test_a_rank_that_begins_to_step_late_is_judged_all_the_same(data):
    run, late = beside_a_fourth_rank(data)
    monitor = Monitor(run.step(20).folder)
    assert found(monitor) == []
    begin(run, late)
    late.write(events.StepEvent(**run.checksums(1), non_finite=[0]))
    assert found(monitor) == [("non_finite", 1, (3,))]
    assert monitor.analysis.latest.groups[0].alignment.late == 0
