import signal
from dataclasses import replace

import pytest

from tests.support.waiting import Scene, message
from tracker.runners.probe.events import (
    EndedEvent,
    ExceptionEvent,
    ExitEvent,
    FailedChild,
    KillEvent,
    SignalEvent,
)

LOST = ExceptionEvent(error="RuntimeError", message="[gloo/pair.cc:547] Connection closed by peer")
OWN = ExceptionEvent(error="ValueError", message="bad batch", site="train.py:9", traceback="mine")


def fail(scene, rank, exception, step=4):
    scene.tell(rank, replace(exception, step=step))
    scene.tell(rank, ExitEvent(code=1))
    scene.now += 0.1


def ended(scene, code=1):
    scene.tell("supervisor", EndedEvent(code=code))
    return scene.found("crash")


@pytest.mark.parametrize("skews", [None, {0: -500, 2: 500}])
def test_the_first_failure_is_told_from_echoes_that_were_written_before_it(skews):
    scene = Scene(3, skews=skews)
    fail(scene, 0, LOST)
    assert scene.found("crash") == []
    fail(scene, 2, OWN)
    scene.reap(1, -signal.SIGTERM)
    (crash,) = ended(scene)
    assert (crash.ranks, crash.step, crash.evidence["echoes"]) == ((2,), 4, [0, 1])
    assert [crash.evidence[key] for key in ("error", "site", "traceback")] == [
        OWN.error,
        OWN.site,
        "mine",
    ]


def test_ranks_that_raise_the_same_error_are_named_together():
    scene = Scene(3)
    for rank, exception in enumerate([OWN, LOST, OWN]):
        fail(scene, rank, exception)
    assert [crash.ranks for crash in ended(scene)] == [(0, 2)]


def test_a_lost_connection_to_a_data_store_is_the_ranks_own_failure():
    scene = Scene(2)
    fail(scene, 1, ExceptionEvent(error="ConnectionResetError", message="Connection reset by peer"))
    fail(scene, 0, LOST)
    assert [crash.ranks for crash in ended(scene)] == [(1,)]


def test_the_launchers_report_gives_the_signal_that_the_supervisor_could_not_read():
    scene = Scene(2)
    fail(scene, 0, LOST)
    scene.reap(1)
    scene.start("parent", "driver", pid=2)
    children = [FailedChild(pid=101, code=-signal.SIGSEGV)]
    scene.tell("parent", ExceptionEvent(error="ProcessExitedException", children=children))
    assert [(one.ranks, one.evidence["signal"]) for one in ended(scene)] == [((1,), "SIGSEGV")]


def test_a_survivor_that_the_launcher_had_to_kill_is_not_the_first():
    scene = Scene(2)
    fail(scene, 1, OWN)
    scene.now += 30
    scene.reap(0, -signal.SIGKILL)
    assert [crash.ranks for crash in ended(scene)] == [(1,)]


def test_a_rank_that_someone_terminated_alone_is_a_crash():
    scene = Scene(2)
    scene.reap(1, -signal.SIGTERM)
    scene.now += 0.1
    fail(scene, 0, LOST)
    assert [(one.ranks, one.evidence["signal"]) for one in ended(scene)] == [((1,), "SIGTERM")]


@pytest.mark.parametrize("attempt", [0, 1])
def test_gloo_failing_to_connect_after_a_restart_is_put_down_to_the_store(attempt):
    scene = Scene(2, joined=[], steps=0)
    refused = replace(LOST, message="Gloo connectFullMesh failed with [gloo/pair.cc:152] timed out")
    for number in range(attempt + 1):
        for rank in (0, 1):
            who = 10 * number + rank
            scene.start(who, "rank", pid=100 + who, rank=rank, world_size=2, attempt=number)
        for rank in (0, 1):
            fail(scene, 10 * number + rank, refused, step=1)
    advised = {one.attempt for one in ended(scene) if "SHARE_RDZV_TCP_STORE=1" in one.advice}
    assert advised == ({1} if attempt else set())


def test_a_rank_that_leaves_early_is_blamed_for_the_lost_connection(snapshot):
    scene = Scene(2)
    scene.tell(0, ExitEvent(code=0))
    fail(scene, 1, LOST)
    (crash,) = ended(scene)
    assert (crash.ranks, crash.evidence["exited_early"]) == ((0,), [0])
    assert message(crash) == snapshot


@pytest.mark.parametrize(
    "event",
    [
        SignalEvent(number=signal.SIGINT),
        SignalEvent(number=signal.SIGTERM),
        KillEvent(reason="hang"),
    ],
)
def test_a_job_that_is_ended_on_purpose_has_not_crashed(event):
    scene = Scene(4)
    scene.tell("supervisor", event)
    scene.now += 0.1
    fail(scene, 0, ExceptionEvent(error="KeyboardInterrupt"))
    fail(scene, 1, LOST)
    scene.reap(2, -signal.SIGTERM)
    scene.now += 30
    scene.reap(3, -signal.SIGKILL)
    assert ended(scene) == []


def test_ranks_that_a_scheduler_reached_just_before_the_supervisor_have_not_crashed():
    scene = Scene(2)
    scene.reap(0, -signal.SIGTERM)
    fail(scene, 1, LOST)
    assert scene.found("crash") == []
    scene.tell("supervisor", SignalEvent(number=signal.SIGTERM))
    assert ended(scene) == []


def test_a_crash_stands_when_the_job_is_interrupted_after_it():
    scene = Scene(2)
    fail(scene, 1, OWN)
    scene.tell("supervisor", SignalEvent(number=signal.SIGINT))
    assert [crash.ranks for crash in ended(scene)] == [(1,)]


@pytest.mark.parametrize(("code", "expected"), [(0, []), (1, [((), None)])])
def test_an_error_outside_the_ranks_counts_only_if_the_job_fails(code, expected):
    scene = Scene(1)
    scene.tell(0, ExitEvent(code=0))
    scene.start("parent", "driver", pid=2)
    scene.tell("parent", OWN)
    assert [(crash.ranks, crash.step) for crash in ended(scene, code)] == expected


@pytest.mark.parametrize(("code", "expected"), [(0, 0), (1, 1)])
def test_a_rank_that_vanishes_has_crashed_only_if_the_job_fails(code, expected):
    scene = Scene(1)
    scene.reap(0)
    assert len(ended(scene, code)) == expected


@pytest.mark.parametrize(("dismissed", "crashes"), [(True, 0), (False, 1)])
def test_a_worker_that_is_killed_once_its_work_is_done_has_not_crashed(dismissed, crashes):
    scene = Scene(2)
    for rank in (0, 1):
        scene.tell(rank, ExitEvent(code=0, dismissed=dismissed))
        scene.reap(rank, 1)
    assert len(ended(scene, 0)) == crashes


ENDS = {
    "error": OWN,
    "devices": replace(
        OWN, module="head", devices={"cpu": ["head.weight"], "cuda:0": ["head.bias"]}
    ),
    "lost peer": LOST,
    "unknown": None,
    "code": 3,
    **{
        name: -signal.Signals[name]
        for name in ("SIGKILL", "SIGTERM", "SIGABRT", "SIGSEGV", "SIGBUS")
    },
}


@pytest.mark.parametrize("end", ENDS)
def test_the_message_for_each_way_to_end(end, snapshot):
    scene = Scene(2)
    (fail if isinstance(ENDS[end], ExceptionEvent) else Scene.reap)(scene, 1, ENDS[end])
    scene.now += 0.1
    fail(scene, 0, replace(LOST, site="train.py:12"))
    assert message(*ended(scene)) == snapshot
