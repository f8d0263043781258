import signal

import pytest

from tests.support.waiting import Scene, call, message
from tracker.runners.probe.events import (
    CallEvent,
    CollectivesEvent,
    ExceptionEvent,
    FailedChild,
    GroupEvent,
    HeartbeatEvent,
    IssuedEvent,
)

KIND = "collective_mismatch"


def reduce(seq, shape=(8,), **more):
    return call("all_reduce", seq, shape=list(shape), dtype="float32", **more)


def announce(scene, rank, entry, **more):
    scene.tell(rank, CallEvent(channel="0", **entry.as_dict(), **more))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_only_the_first_mismatch_is_told_whichever_log_is_read_first(order):
    scene = Scene(3)
    for rank in order:
        calls = [reduce(5), reduce(6), call("barrier", 7)]
        if rank == 1:
            calls[1:] = [call("broadcast", 6, site="train.py:14"), reduce(7)]
        scene.tell(rank, CollectivesEvent(entries=calls))
    (mismatch,) = scene.found(KIND)
    assert [(one["ranks"], one["op"]) for one in mismatch.evidence["calls"]] == [
        ([0, 2], "all_reduce"),
        ([1], "broadcast"),
    ]
    assert (mismatch.ranks, mismatch.evidence["seq"]) == ((1,), 6)


def test_groups_of_one_name_with_other_members_are_not_compared():
    scene = Scene(4)
    for rank in range(4):
        scene.tell(rank, GroupEvent(name="1", ranks=[0, 1] if rank < 2 else [2, 3]))
        scene.tell(rank, CollectivesEvent(entries=[reduce(1, [1 + rank // 2], group="1")]))
    assert scene.found(KIND) == []


def rank_1_breaks_the_pattern(**more):
    scene = Scene(2)
    announce(scene, 0, reduce(1, step=1), **more)
    announce(scene, 1, reduce(1, step=1))
    announce(scene, 1, reduce(9, [16]))
    assert scene.found(KIND) == []  # rank 0 may yet do the same
    return scene


def test_a_rank_that_aborted_without_a_word_is_known_to_have_kept_to_its_pattern():
    scene = rank_1_breaks_the_pattern()
    scene.reap(0, -signal.SIGABRT)
    (mismatch,) = scene.found(KIND)
    assert [one["shape"] for one in mismatch.evidence["calls"]] == [[8], [16]]


def test_so_is_one_whose_abort_only_its_launcher_saw():
    scene = rank_1_breaks_the_pattern()
    scene.reap(0)
    scene.start("launcher", "driver", pid=2)
    children = [FailedChild(pid=100, code=-signal.SIGABRT)]
    scene.tell("launcher", ExceptionEvent(error="ChildFailedError", children=children))
    assert len(scene.found(KIND)) == 1


def test_a_rank_that_was_killed_before_it_came_proves_nothing():
    scene = rank_1_breaks_the_pattern()
    scene.reap(0, -signal.SIGKILL)
    assert scene.found(KIND) == []


@pytest.mark.parametrize(("more", "expected"), [({}, 1), ({"last": True}, 0)])
def test_passing_a_position_in_silence_counts_unless_the_rank_has_stopped_telling(more, expected):
    scene = rank_1_breaks_the_pattern(**more)
    scene.tell(0, IssuedEvent(issued={"0": 9}))
    assert len(scene.found(KIND)) == expected


def rank_0_adds_a_call_of_its_own():
    scene = Scene(2)
    announce(scene, 0, reduce(9, [1]))
    return scene


@pytest.mark.parametrize(("size", "expected"), [(1796, 1), (1, 0)])
def test_a_scripts_call_is_held_against_what_ddp_issued_on_the_other_rank(size, expected):
    scene = rank_0_adds_a_call_of_its_own()
    scene.tell(1, CollectivesEvent(entries=[reduce(9, [size])]))
    scene.reap(0, -signal.SIGABRT)
    scene.reap(1, 1)
    assert len(scene.found(KIND)) == expected


@pytest.mark.parametrize(("waited", "expected"), [(0, 1), (600, 0)])
def test_an_abort_inside_an_unanswered_call_is_a_mismatch_unless_it_is_a_timeout(waited, expected):
    scene = rank_0_adds_a_call_of_its_own()
    scene.now += waited
    scene.tell(0, HeartbeatEvent(step=4, progress=3, idle=waited))
    scene.reap(0, -signal.SIGABRT)
    scene.reap(1, -signal.SIGTERM)
    assert len(scene.found(KIND)) == expected


@pytest.mark.parametrize(
    "calls",
    [
        [(reduce(1), {}), (call("barrier"), {})],
        [(reduce(1), {}), (reduce(1, [16]), {})],
        [(reduce(1), {"options": "sum"}), (reduce(1), {"options": "max"})],
        [
            (call(op, peer=peer, shape=[n], dtype="int8"), {})
            for op, peer, n in [("send", 1, 3), ("recv", 0, 8)]
        ],
        [(call("all_to_all", dtype="int8"), {"sends": [5, n], "receives": 5}) for n in (9, 5)],
    ],
    ids=["ops", "sizes", "options", "p2p", "splits"],
)
def test_the_message_for_each_way_to_differ(calls, snapshot):
    scene = Scene(2)
    for rank, (entry, more) in enumerate(calls):
        announce(scene, rank, entry, **more)
    assert message(*scene.found(KIND)) == snapshot
