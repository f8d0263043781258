import os

import pytest

from tracker.launch.supervisor_log import SupervisorLog
from tracker.logs.trials import open_trial
from tracker.runners.probe.events import (
    EndedEvent,
    ParametersEvent,
    ProcessEvent,
    StepEvent,
    UpdateEvent,
)
from tracker.runners.probe.log import Log


@pytest.fixture
def log(data):
    log = SupervisorLog(data.new_run(), None)
    yield log
    log.close()


def write_rank(folder, pid, *events):
    rank = Log(folder.path, ProcessEvent(role="rank", rank=0, world_size=1, attempt=0, pid=pid))
    for event in events:
        rank.write(event)
    rank.close()


def test_the_ranks_of_every_trial_have_their_gpus(log):
    first, own = log.first.folder, os.getpid()
    write_rank(first, own, ParametersEvent(rows=[], gpus=["a"]))
    write_rank(open_trial(first, "0.2"), own + 1, ParametersEvent(rows=[], gpus=["b"]))
    log.scan(other_nodes=False)
    assert log.gpus() == {own: ["a"], own + 1: ["b"]}

    write_rank(open_trial(first, "0.3"), own, ParametersEvent(rows=[], gpus=["c"]))
    log.scan(other_nodes=False)
    assert log.gpus()[own] == ["c"]


def test_the_store_never_takes_the_detectors_over(log):
    assert log.assessment_of(log.first.folder) is None
    assert log.first.monitor is None


def test_the_store_gets_no_assessment_of_an_ended_run_whose_logs_have_grown(log):
    folder = log.first.folder
    write_rank(folder, os.getpid(), StepEvent(step=1))
    log.write(EndedEvent(code=0))
    ended = log.first.poll()
    folder.edit(UpdateEvent(name="renamed"))
    assert log.assessment_of(folder) is ended and ended.ended_at
    write_rank(folder, os.getpid() + 1, StepEvent(step=1))
    assert log.assessment_of(folder) is None
