import pytest

from tests.support.waiting import Scene, call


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
    assert hang.summary == (
        "Rank 0 waits in recv at train.py:10 for rank 1; rank 1 waits in recv at train.py:12 for "
        "rank 0. This is a deadlock."
    )
    assert (hang.step, hang.ranks) == (4, (0, 1))


def test_ranks_that_overflowed_and_went_ahead_are_blamed_for_the_collective_they_skipped():
    scene = Scene(4)
    for rank in range(4):
        scene.tell(rank, "overflow", step=4, found=rank < 2, scale=1024.0)
    scene.step([0, 1], overflow=True)
    for rank in (0, 1):
        scene.wait(rank, call("send", step=5, peer=rank + 2, site="train.py:30"))
        scene.wait(rank + 2, call("all_reduce"))
    (hang,) = scene.after(6)
    assert (hang.step, hang.ranks) == (4, (0, 1))
    assert "Ranks 0-1 overflowed at step 4 and skipped it." in hang.summary
    awaited = hang.evidence["awaited"]
    assert [awaited[key] for key in ("op", "site", "waiting", "absent")] == [
        *("all_reduce", "train.py:10", [2, 3], [0, 1])
    ]


def test_a_rank_out_of_batches_is_blamed_although_it_waits_too():
    scene = Scene(2)
    scene.wait(0, call("barrier"), exhausted=True)
    scene.wait(1, call("all_reduce"))
    (hang,) = scene.after(6)
    assert hang.ranks == (0,) and "Rank 0 ran out of batches" in hang.summary


def test_the_chain_is_followed_across_groups_to_the_rank_that_is_not_coming():
    scene = Scene(4, groups={"1": [0, 1], "2": [1, 2, 3]})
    scene.wait(0, call("all_reduce", group="1"))
    for rank in (1, 2):
        scene.wait(rank, call("all_gather", group="2"))
    scene.pause(3)
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert hang.ranks == (3,) and "Rank 3 stands at train.py:20." in hang.summary
    assert [(w["waiting"], w["absent"]) for w in hang.evidence["waits"]] == [
        ([1, 2], [3]),
        ([0], [1]),
    ]


def test_identical_stacks_are_grouped_and_the_absent_ranks_comes_first():
    scene = others_wait_for_rank_2()
    scene.pause(2, "queue.get()")
    (hang,) = scene.after(62)
    assert [stack["ranks"] for stack in hang.evidence["stacks"]] == [[2], [0, 1]]
    assert hang.evidence["details"][:2] == [
        "Stack of rank 2:",
        "  train.py:20 in main: queue.get()",
    ]


def test_a_broadcast_that_does_not_need_the_absent_rank_proves_nothing():
    scene = Scene(3)
    scene.wait(0, call("broadcast"))
    scene.wait(1, call("recv", peer=0))
    scene.pause(2, works=True)
    assert scene.after(300) == []


def test_a_collective_that_every_rank_has_issued_is_no_deadlock_but_passes_the_limit():
    scene = Scene(2)
    for rank in (0, 1):
        scene.wait(rank, call("all_reduce", backend="nccl"), blocked=False, cpu=1.0)
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert hang.ranks == (0, 1) and "which every rank has issued" in hang.summary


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
    assert "Rank 2 is spinning at train.py:20" in hang.summary


@pytest.mark.parametrize(
    ("cpu", "told"), [(None, "has gone silent"), (0, "is stopped"), (99, "is holding the GIL")]
)
def test_a_silent_rank_is_named(cpu, told):
    scene = others_wait_for_rank_2()
    assert scene.after(50) == []
    if cpu is not None:
        scene.tell("supervisor", "system", pid=102, values={"cpu_percent": cpu})
    (hang,) = scene.after(12)
    assert hang.ranks == (2,) and f"Rank 2 {told}" in hang.summary


def test_a_rank_that_never_joins_is_named_under_the_default_limit():
    scene = Scene(3, joined=[0, 2], steps=0)
    for rank in (0, 2):
        scene.pause(rank, blocked=True, pending=[{"op": "init_process_group", "step": 1}])
    assert scene.after(88) == []
    (hang,) = scene.after(4)
    assert (hang.ranks, hang.step) == ((1,), 1)


def test_a_rank_that_has_exited_is_a_deadlock():
    scene = others_wait_for_rank_2()
    scene.pause(2, works=True)
    scene.after(30)
    scene.tell(2, "exit", code=0)
    scene.reap(2, 0)
    assert scene.after(4) == []
    (hang,) = scene.after(4)
    assert "Rank 2 exited with code 0 after 3 steps. This is a deadlock." in hang.summary


def test_after_a_crash_the_launcher_has_the_whole_limit_to_end_the_job():
    scene = others_wait_for_rank_2()
    scene.reap(2, 1)
    assert scene.after(58) == []
    (hang,) = scene.after(4)
    assert "Rank 2 exited with code 1 after 3 steps." in hang.summary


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
    scene.tell(0, "exception", step=4, error="RuntimeError", message="gloo: Timed out waiting")
    scene.tell(0, "heartbeat", step=4, progress=99)
    assert [hang.resolved for hang in scene.found("hang")] == [False]


def test_once_the_run_is_over_only_what_the_supervisor_recorded_counts():
    live = others_wait_for_rank_2()
    live.pause(2)
    (hang,) = live.after(62)
    for recorded in ([], [hang]):
        rebuilt = others_wait_for_rank_2()
        for finding in recorded:
            rebuilt.tell("supervisor", "finding", finding=finding.to_json())
        rebuilt.tell("supervisor", "ended", code=1)
        rebuilt.now += 1e6
        assert rebuilt.found("hang") == recorded


def test_without_heartbeats_silence_means_nothing_and_the_coverage_says_so():
    scene = Scene(1, hang_timeout=5)
    scene.tell(0, "switched_off", instruments=["heartbeat"])
    assert scene.after(100) == []
    assert any("heartbeat" in gap for gap in scene.analysis.assess(scene.now).coverage.not_checked)
