"""What a rank's stall says on NCCL, over times that a real job would make a test wait for."""

import signal

import pytest

from tests.support.waiting import Scene, call

REDUCE = call("all_reduce", backend="nccl", started=True)


def on_gpus(size, **options):
    scene = Scene(size, **options)
    for rank in range(size):
        scene.tell(rank, "parameters", rows=[], device=f"cuda:{rank}")
    return scene


def waits(scene, rank, pending=REDUCE, **stall):
    scene.pause(rank, cpu=1.0, gpu="waiting", pending=[pending], reached={"0": 1}, **stall)


def test_a_stuck_gpu_is_reported_at_the_default_limit_though_its_host_spins():
    scene = on_gpus(2)
    waits(scene, 0)
    scene.pause(1, "loss.item()", cpu=1.0, gpu="backward", reached={"0": 1}, queued={"0": 1})
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, hang.step) == ((1,), 4)
    assert "Rank 1 has a GPU that has not finished the backward pass in step 4." in hang.summary


def test_a_call_that_is_pending_beside_an_idle_gpu_holds_no_one_up():
    scene = on_gpus(2)
    waits(scene, 0)
    early = call("recv", peer=0, backend="nccl", started=True)
    scene.pause(1, cpu=1.0, gpu="idle", in_torch=True, pending=[early])
    assert scene.after(300) == []


@pytest.mark.parametrize(("cpu", "blamed"), [(99, (2,)), (0, (1, 2))])
def test_a_silent_rank_that_spins_may_only_be_waiting_for_its_gpu(cpu, blamed):
    scene = on_gpus(3)
    waits(scene, 0)
    scene.pause(2, gpu="idle")
    scene.after(50)
    scene.tell("supervisor", "system", pid=101, values={"cpu_percent": cpu})
    assert [hang.ranks for hang in scene.after(12)] == [blamed]


def timed_out(scene, seconds=20):
    waits(scene, 0, timeout=[scene.now + seconds, seconds])
    scene.after(seconds)
    scene.step([0])  # the abort frees the stream


def test_a_rank_that_comes_after_the_timeout_is_still_the_one_that_never_came():
    scene = on_gpus(2, skews={0: 3600, 1: 0})
    scene.pause(1, gpu="idle")
    waits(scene, 0, timeout=[scene.now + 3600 + 20, 20])
    scene.after(20)
    scene.step()
    waits(scene, 1, call("all_reduce", step=5, backend="nccl"))
    scene.after(4)
    scene.tell(0, "exception", step=5, error="DistBackendError", message="communicator was aborted")
    (crash,) = scene.found("crash")
    assert (crash.ranks, crash.step, crash.evidence["timed_out"]) == ((1,), 4, [0])


def test_an_abort_long_before_the_timeout_is_the_ranks_own():
    scene = on_gpus(2)
    scene.pause(1, gpu="idle")
    waits(scene, 0, timeout=[scene.now + 600, 600])
    scene.after(20)
    scene.reap(0, -signal.SIGABRT)
    assert [crash.summary for crash in scene.found("crash")] == ["Rank 0 died of SIGABRT."]


def test_a_rank_that_failed_by_itself_comes_before_the_timeout_that_it_caused():
    scene = on_gpus(2)
    scene.tell(1, "exception", step=4, error="ValueError", message="no such shard")
    scene.reap(1, 1)
    timed_out(scene)
    scene.reap(0, -signal.SIGABRT)
    assert [crash.summary for crash in scene.found("crash")] == [
        "Rank 1 raised ValueError: no such shard."
    ]


def test_nothing_is_made_up_about_a_rank_that_described_no_pause():
    scene = on_gpus(2)
    timed_out(scene)
    scene.reap(0, -signal.SIGABRT)
    (crash,) = scene.found("crash")
    assert crash.ranks == (1,) and "Rank 1 never came." in crash.summary
