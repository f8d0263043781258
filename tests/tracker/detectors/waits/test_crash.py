import signal

import pytest

from tests.support.waiting import Scene

LOST = {"error": "RuntimeError", "message": "[gloo/pair.cc:547] Connection closed by peer"}
OWN = {"error": "ValueError", "message": "bad batch", "site": "train.py:9", "traceback": "mine"}


def fail(scene, rank, exception, step=4):
    scene.tell(rank, "exception", step=step, **exception)
    scene.tell(rank, "exit", code=1)
    scene.now += 0.1


def ended(scene, code=1):
    scene.tell("supervisor", "ended", code=code)
    return scene.found("crash")


@pytest.mark.parametrize("skews", [None, {0: -500, 2: 500}])
def test_the_first_failure_is_told_from_echoes_that_were_written_before_it(skews):
    scene = Scene(3, skews=skews)
    fail(scene, 0, LOST)
    assert scene.found("crash") == []
    fail(scene, 2, OWN)
    scene.reap(1, -signal.SIGTERM)
    (crash,) = ended(scene)
    assert crash.summary == "Rank 2 raised ValueError at train.py:9: bad batch."
    assert (crash.step, crash.evidence["traceback"], crash.evidence["echoes"]) == (
        4,
        "mine",
        [0, 1],
    )


def test_ranks_that_raise_the_same_error_are_named_together():
    scene = Scene(3)
    for rank, exception in enumerate([OWN, LOST, OWN]):
        fail(scene, rank, exception)
    assert [crash.ranks for crash in ended(scene)] == [(0, 2)]


def test_a_lost_connection_to_a_data_store_is_the_ranks_own_failure():
    scene = Scene(2)
    fail(scene, 1, {"error": "ConnectionResetError", "message": "Connection reset by peer"})
    fail(scene, 0, LOST)
    assert [crash.ranks for crash in ended(scene)] == [(1,)]


def test_the_launchers_report_gives_the_signal_that_the_supervisor_could_not_read():
    scene = Scene(2)
    fail(scene, 0, LOST)
    scene.reap(1)
    scene.start("parent", "driver", pid=2)
    children = [{"pid": 101, "code": -signal.SIGSEGV}]
    scene.tell("parent", "exception", error="ProcessExitedException", children=children)
    assert [crash.summary for crash in ended(scene)] == ["Rank 1 died of SIGSEGV."]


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
    assert [crash.summary for crash in ended(scene)] == ["Rank 1 died of SIGTERM."]


def test_a_rank_that_leaves_early_is_blamed_for_the_lost_connection():
    scene = Scene(2)
    scene.tell(0, "exit", code=0)
    fail(scene, 1, LOST)
    (crash,) = ended(scene)
    assert crash.ranks == (0,)
    assert crash.summary.startswith("Rank 0 ended after 3 steps, while rank 1 still needed it")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("signal", {"number": signal.SIGINT}),
        ("signal", {"number": signal.SIGTERM}),
        ("kill", {"reason": "hang"}),
    ],
)
def test_a_job_that_is_ended_on_purpose_has_not_crashed(kind, fields):
    scene = Scene(4)
    scene.tell("supervisor", kind, **fields)
    scene.now += 0.1
    fail(scene, 0, {"error": "KeyboardInterrupt"})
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
    scene.tell("supervisor", "signal", number=signal.SIGTERM)
    assert ended(scene) == []


def test_a_crash_stands_when_the_job_is_interrupted_after_it():
    scene = Scene(2)
    fail(scene, 1, OWN)
    scene.tell("supervisor", "signal", number=signal.SIGINT)
    assert [crash.ranks for crash in ended(scene)] == [(1,)]


@pytest.mark.parametrize(("code", "expected"), [(0, []), (1, [((), None)])])
def test_an_error_outside_the_ranks_counts_only_if_the_job_fails(code, expected):
    scene = Scene(1)
    scene.tell(0, "exit", code=0)
    scene.start("parent", "driver", pid=2)
    scene.tell("parent", "exception", **OWN)
    assert [(crash.ranks, crash.step) for crash in ended(scene, code)] == expected


@pytest.mark.parametrize(("code", "expected"), [(0, 0), (1, 1)])
def test_a_rank_that_vanishes_has_crashed_only_if_the_job_fails(code, expected):
    scene = Scene(1)
    scene.reap(0)
    assert len(ended(scene, code)) == expected


@pytest.mark.parametrize(("said", "crashes"), [({"dismissed": True}, 0), ({}, 1)])
def test_a_worker_that_is_killed_once_its_work_is_done_has_not_crashed(said, crashes):
    scene = Scene(2)
    for rank in (0, 1):
        scene.tell(rank, "exit", code=0, **said)
        scene.reap(rank, 1)
    assert len(ended(scene, 0)) == crashes
