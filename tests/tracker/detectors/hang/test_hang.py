import pytest

from tests.support.waiting import Scene, call, causes, message, on_gpus, wait_on_gpu
from tracker.runners.probe.events import (
    Collective,
    EndedEvent,
    ExceptionEvent,
    ExitEvent,
    FindingEvent,
    Frame,
    HeartbeatEvent,
    OverflowEvent,
    SwitchedOffEvent,
    SystemEvent,
)


def waits(hang):
    return [(wait["waiting"], wait["absent"]) for wait in hang.evidence["waits"]]


def others_wait_for_rank_2(**options):
    scene = Scene(3, **options)
    for rank in (0, 1):
        scene.wait(rank, call("barrier"))
    return scene


@pytest.mark.parametrize("skews", [None, {0: -86_400, 1: 3600}])
def test_a_deadlock_is_reported_within_ten_seconds_whatever_the_timeout_and_the_clocks(skews):
    scene = Scene(2, skews=skews, hang_timeout=3600)
    scene.wait(0, call("recv", peer=1))
    scene.wait(1, call("recv", peer=0, site="train.py:12"))
    assert scene.after(2) == []
    (hang,) = scene.after(4)
    assert hang.evidence["proved"] and waits(hang) == [([0], [1]), ([1], [0])]
    assert (hang.step, hang.ranks) == (4, (0, 1))


def test_ranks_that_overflowed_and_went_ahead_are_blamed_for_the_collective_they_skipped(snapshot):
    scene = Scene(4)
    for rank in range(4):
        scene.tell(rank, OverflowEvent(step=4, found=rank < 2, scale=1024.0))
    scene.step([0, 1], overflow=True)
    for rank in (0, 1):
        scene.wait(rank, call("send", step=5, peer=rank + 2, site="train.py:30"))
        scene.wait(rank + 2, call("all_reduce"))
    (hang,) = scene.after(6)
    assert (hang.step, hang.ranks) == (4, (0, 1))
    assert causes(hang) == ["overflowed"] and message(hang) == snapshot
    awaited = hang.evidence["awaited"]
    assert [awaited[key] for key in ("op", "site", "waiting", "absent")] == [
        *("all_reduce", "train.py:10", [2, 3], [0, 1])
    ]


def test_a_rank_out_of_batches_is_blamed_although_it_waits_too(snapshot):
    scene = Scene(2)
    scene.wait(0, call("barrier"), exhausted=True)
    scene.wait(1, call("all_reduce"))
    (hang,) = scene.after(6)
    assert (hang.ranks, causes(hang)) == ((0,), ["out_of_batches"])
    assert message(hang) == snapshot


def test_the_chain_is_followed_across_groups_to_the_rank_that_is_not_coming():
    scene = Scene(4, groups={"1": [0, 1], "2": [1, 2, 3]})
    scene.wait(0, call("all_reduce", group="1"))
    for rank in (1, 2):
        scene.wait(rank, call("all_gather", group="2"))
    scene.pause(3)
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, causes(hang)) == ((3,), ["stuck"])
    assert waits(hang) == [([1, 2], [3]), ([0], [1])]


def test_identical_stacks_are_grouped_and_the_absent_ranks_comes_first(snapshot):
    scene = others_wait_for_rank_2()
    scene.pause(2, "queue.get()")
    (hang,) = scene.after(62)
    assert [stack["ranks"] for stack in hang.evidence["stacks"]] == [[2], [0, 1]]
    assert message(hang) == snapshot


def test_a_broadcast_that_does_not_need_the_absent_rank_proves_nothing():
    scene = Scene(3)
    scene.wait(0, call("broadcast"))
    scene.wait(1, call("recv", peer=0))
    scene.pause(2, works=True)
    assert scene.after(300) == []


def test_a_collective_that_every_rank_has_issued_is_no_deadlock_but_passes_the_limit(snapshot):
    scene = Scene(2)
    for rank in (0, 1):
        scene.wait(rank, call("all_reduce", backend="nccl"), blocked=False, cpu=1.0)
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, waits(hang), hang.evidence["proved"]) == ((0, 1), [([0, 1], [])], False)
    assert message(hang) == snapshot


def test_without_a_flight_recorder_the_counters_show_who_waits_in_backward():
    scene = Scene(2)
    scene.pause(0, in_torch=True, reached={"0": 9})
    scene.pause(1, reached={"0": 8})
    (hang,) = scene.after(62)
    assert hang.ranks == (1,) and hang.evidence["awaited"]["waiting"] == [0]


def test_the_default_limit_excuses_a_working_rank_and_an_explicit_one_does_not():
    for settings, expected in (({}, []), ({"hang_timeout": 20}, [(2,)])):
        scene = others_wait_for_rank_2(**settings)
        scene.pause(2, works=True)
        assert scene.after(18) == []
        assert [hang.ranks for hang in scene.after(1000)] == expected


def test_the_default_limit_follows_the_pace_of_the_run():
    scene = Scene(2)
    scene.step(seconds=100)
    scene.wait(0, call("barrier", step=5))
    scene.pause(1)
    assert scene.after(290) == []
    assert len(scene.after(20)) == 1


@pytest.mark.parametrize(("line", "limit"), [("while not ready: pass", 60), ("fit(data)", 600)])
def test_one_busy_line_gets_longer_unless_it_is_an_empty_loop(line, limit):
    scene = others_wait_for_rank_2()
    scene.pause(2, line, cpu=1.0)
    assert scene.after(limit - 2) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, causes(hang)) == ((2,), ["spinning"])


@pytest.mark.parametrize(("cpu", "cause"), [(None, "silent"), (0, "stopped"), (99, "holds_gil")])
def test_a_silent_rank_is_named(cpu, cause, snapshot):
    scene = others_wait_for_rank_2()
    assert scene.after(50) == []
    if cpu is not None:
        scene.tell("supervisor", SystemEvent(pid=102, values={"cpu_percent": cpu}))
    (hang,) = scene.after(12)
    assert (hang.ranks, causes(hang)) == ((2,), [cause])
    assert message(hang) == snapshot


def test_ranks_that_read_a_tensor_get_as_long_as_a_busy_line():
    scene = Scene(2)
    read = Collective(op="a read of a tensor", step=1, group="oneflow", seq=0, backend="oneflow")
    for rank in range(2):
        scene.pause(rank, blocked=True, pending=[read], cpu=1.0)
    assert scene.after(598) == []
    (hang,) = scene.after(4)
    assert hang.evidence["awaited"]["op"] == read.op


def test_a_rank_that_never_joins_is_named_under_the_default_limit(snapshot):
    scene = Scene(3, joined=[0, 2], steps=0)
    for rank in (0, 2):
        scene.pause(rank, blocked=True, pending=[Collective(op="init_process_group", step=1)])
    assert scene.after(88) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, hang.step, causes(hang)) == ((1,), 1, ["never_joined"])
    assert message(hang) == snapshot


def test_a_rank_that_has_exited_is_a_deadlock(snapshot):
    scene = others_wait_for_rank_2()
    scene.pause(2, works=True)
    scene.after(30)
    scene.tell(2, ExitEvent(code=0))
    scene.reap(2, 0)
    assert scene.after(4) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, causes(hang), hang.evidence["proved"]) == ((2,), ["exited"], True)
    assert message(hang) == snapshot


def test_after_a_crash_the_launcher_has_the_whole_limit_to_end_the_job(snapshot):
    scene = others_wait_for_rank_2()
    scene.reap(2, 1)
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, causes(hang), hang.evidence["proved"]) == ((2,), ["failed"], False)
    assert message(hang) == snapshot


def test_a_notebook_may_idle_and_a_lone_script_may_not():
    for beat, expected in (({"interactive": True}, 0), ({}, 1)):
        scene = Scene(1)
        scene.pause(0, beat=beat)
        assert scene.after(170) == []
        assert len(scene.after(20)) == expected


def test_a_job_that_was_suspended_with_its_supervisor_is_not_hung():
    scene = Scene(2, hang_timeout=20)
    scene.found("hang")
    scene.now += 500
    assert scene.found("hang") == []
    assert len(scene.after(8)) == 1  # had the ranks stayed silent


def test_a_hang_keeps_its_id_and_resolves_when_progress_resumes():
    scene = others_wait_for_rank_2()
    scene.pause(2)
    (first,) = scene.after(62)
    scene.step()
    (resolved,) = scene.found("hang")
    assert (resolved.id, resolved.resolved, first.resolved) == (first.id, True, False)
    assert scene.analysis.assess(scene.now).status == "running"


def test_the_blame_stays_where_it_is_when_a_waiting_rank_falls_silent():
    scene = others_wait_for_rank_2()
    scene.pause(2)
    scene.after(62)
    scene.silence(0)
    scene.silence(1)
    assert [hang.evidence["awaited"]["absent"] for hang in scene.after(200)] == [[2]]


def test_a_collective_that_times_out_does_not_resolve_the_hang():
    scene = others_wait_for_rank_2()
    scene.pause(2)
    scene.after(62)
    scene.tell(0, ExceptionEvent(step=4, error="RuntimeError", message="gloo: Timed out waiting"))
    scene.tell(0, HeartbeatEvent(step=4, progress=99))
    assert [hang.resolved for hang in scene.found("hang")] == [False]


def test_once_the_run_is_over_only_what_the_supervisor_recorded_counts():
    live = others_wait_for_rank_2()
    live.pause(2)
    (hang,) = live.after(62)
    for recorded in ([], [hang]):
        rebuilt = others_wait_for_rank_2()
        for finding in recorded:
            rebuilt.tell("supervisor", FindingEvent(finding=finding.to_json()))
        rebuilt.tell("supervisor", EndedEvent(code=1))
        rebuilt.now += 1e6
        assert rebuilt.found("hang") == recorded


def test_without_heartbeats_silence_means_nothing_and_the_coverage_says_so():
    scene = Scene(1, hang_timeout=5)
    scene.tell(0, SwitchedOffEvent(instruments=["heartbeat"]))
    assert scene.after(100) == []
    assert any("heartbeat" in gap for gap in scene.analysis.assess(scene.now).coverage.not_checked)


@pytest.mark.parametrize(
    ("cause", "pause"),
    [
        ("working", {"works": True}),
        ("spinning", {"cpu": 1.0}),
        ("handling_exception", {"handling": "MemoryError: no room"}),
        (
            "in_dataloader",
            {"stack": [Frame(file="utils/data/dataloader.py", line=9, function="get")]},
        ),
    ],
)
def test_the_message_says_what_the_absent_ranks_are_doing(cause, pause, snapshot):
    scene = Scene(3, hang_timeout=20)
    scene.wait(0, call("barrier"))
    for rank in (1, 2):
        scene.pause(rank, **pause)
    (hang,) = scene.after(20)
    assert (hang.ranks, causes(hang)) == ((1, 2), [cause])
    assert message(hang) == snapshot


def test_two_ranks_that_both_send_first_are_told_how_to_pair_their_calls(snapshot):
    scene = Scene(2)
    for rank in (0, 1):
        scene.wait(rank, call("send", peer=1 - rank))
    assert message(*scene.after(6)) == snapshot


def test_groups_that_gpus_enter_in_opposite_order_are_a_deadlock(snapshot):
    scene = on_gpus(2, groups={"1": [0, 1], "2": [0, 1]})
    for rank, (first, second) in enumerate(["12", "21"]):
        pending = [call("all_reduce", group=first, backend="nccl", started=True)]
        scene.pause(
            rank, gpu="waiting", pending=pending, reached={"1": 1, "2": 1}, queued={second: 1}
        )
    (hang,) = scene.after(6)
    assert (hang.evidence["proved"], hang.evidence["opposite_order"]) == (True, ["1", "2"])
    assert message(hang) == snapshot


def test_a_stuck_gpu_is_reported_at_the_default_limit_though_its_host_spins(snapshot):
    scene = on_gpus(2)
    wait_on_gpu(scene, 0)
    scene.pause(1, "loss.item()", cpu=1.0, gpu="backward", reached={"0": 1}, queued={"0": 1})
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, hang.step) == ((1,), 4)
    assert causes(hang) == ["gpu_stuck"] and message(hang) == snapshot


def test_a_call_that_is_pending_beside_an_idle_gpu_holds_no_one_up():
    scene = on_gpus(2)
    wait_on_gpu(scene, 0)
    early = call("recv", peer=0, backend="nccl", started=True)
    scene.pause(1, cpu=1.0, gpu="idle", in_torch=True, pending=[early])
    assert scene.after(300) == []


@pytest.mark.parametrize(("cpu", "blamed"), [(99, (2,)), (0, (1, 2))])
def test_a_silent_rank_that_spins_may_only_be_waiting_for_its_gpu(cpu, blamed):
    scene = on_gpus(3)
    wait_on_gpu(scene, 0)
    scene.pause(2, gpu="idle")
    scene.after(50)
    scene.tell("supervisor", SystemEvent(pid=101, values={"cpu_percent": cpu}))
    assert [hang.ranks for hang in scene.after(12)] == [blamed]
