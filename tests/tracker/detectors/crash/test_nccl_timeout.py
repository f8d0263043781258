"""NCCL's timeout, over times that a real job would make a test wait for."""

import signal

from tests.support.waiting import call, causes, message, on_gpus, wait_on_gpu
from tracker.runners.probe.events import ExceptionEvent


def timed_out(scene, seconds=20):
    wait_on_gpu(scene, 0, timeout=(scene.now + seconds, seconds))
    scene.after(seconds)
    scene.step([0])  # the abort frees the stream


def test_a_rank_that_comes_after_the_timeout_is_still_the_one_that_never_came():
    scene = on_gpus(2, skews={0: 3600, 1: 0})
    scene.pause(1, gpu="idle")
    wait_on_gpu(scene, 0, timeout=(scene.now + 3600 + 20, 20))
    scene.after(20)
    scene.step()
    wait_on_gpu(scene, 1, call("all_reduce", step=5, backend="nccl"))
    scene.after(4)
    scene.tell(
        0, ExceptionEvent(step=5, error="DistBackendError", message="communicator was aborted")
    )
    (crash,) = scene.found("crash")
    assert (crash.ranks, crash.step, crash.evidence["timed_out"]) == ((1,), 4, [0])


def test_an_abort_long_before_the_timeout_is_the_ranks_own():
    scene = on_gpus(2)
    scene.pause(1, gpu="idle")
    wait_on_gpu(scene, 0, timeout=(scene.now + 600, 600))
    scene.after(20)
    scene.reap(0, -signal.SIGABRT)
    assert [(c.ranks, c.evidence["signal"]) for c in scene.found("crash")] == [((0,), "SIGABRT")]


def test_a_rank_that_failed_by_itself_comes_before_the_timeout_that_it_caused():
    scene = on_gpus(2)
    scene.tell(1, ExceptionEvent(step=4, error="ValueError", message="no such shard"))
    scene.reap(1, 1)
    timed_out(scene)
    scene.reap(0, -signal.SIGABRT)
    assert [(c.ranks, c.evidence["error"]) for c in scene.found("crash")] == [((1,), "ValueError")]


def test_nothing_is_made_up_about_a_rank_that_described_no_pause(snapshot):
    scene = on_gpus(2)
    timed_out(scene)
    scene.reap(0, -signal.SIGABRT)
    (crash,) = scene.found("crash")
    assert (crash.ranks, causes(crash)) == ((1,), ["never_arrived"])
    assert message(crash) == snapshot
