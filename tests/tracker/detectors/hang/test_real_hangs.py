"""Real ranks. The hard limit is tested only where no pause of a slow machine can pass it early."""

from tests.support.ranks import has, of_kind, script, site
from tests.support.waiting import causes


def only_hang(recorded):
    (hang,) = of_kind(recorded.assessment, "hang")
    return hang


def test_a_chain_of_waits_across_groups_that_closes_is_a_proved_deadlock(record, tmp_path):
    path = script(
        tmp_path,
        """
        pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
        net = DDP(model)
        for step in range(5):
            train(net)
        if rank == 0:
            dist.all_reduce(torch.ones(1), group=pairs[0])
        elif rank == 1:
            dist.barrier(group=pairs[1])
        else:
            dist.recv(torch.ones(1), src=0)
        """,
    )
    recorded = record(path, ranks=3, until=has("hang"))
    hang = only_hang(recorded)
    assert (hang.step, hang.ranks, hang.evidence["proved"]) == (6, (0, 1, 2), True)
    assert [(w["waiting"], w["op"], w["site"], w["absent"]) for w in hang.evidence["waits"]] == [
        ([0], "all_reduce", site(path, "dist.all_reduce"), [1]),
        ([1], "barrier", site(path, "dist.barrier"), [2]),
        ([2], "recv", site(path, "dist.recv"), [0]),
    ]
    assert recorded.assessment.status == "hung"


def test_a_rank_that_caught_an_exception_and_left_the_loop_is_named(record, tmp_path):
    path = script(
        tmp_path,
        """
        net = DDP(model)
        try:
            for step in range(1, 9):
                if (rank, step) == (1, 5):
                    raise MemoryError("no room")
                train(net)
        finally:
            dist.barrier()
        """,
    )

    def all_have_spoken(run):
        found = of_kind(run, "hang") + of_kind(run, "collective_mismatch")
        return [finding.ranks for finding in found] == [(1,), (1,)]

    recorded = record(path, ranks=3, until=all_have_spoken)
    hang = only_hang(recorded)
    assert (hang.step, hang.ranks) == (5, (1,))
    assert causes(hang) == ["handling_exception"]
    assert recorded.events("stall", rank=1)[-1].handling == "MemoryError: no room"
    awaited = hang.evidence["awaited"]
    assert (awaited["op"], awaited["site"]) == ("all_reduce", site(path, ".backward()"))
    assert hang.evidence["stacks"][0]["ranks"] == [1]
    (mismatch,) = of_kind(recorded.assessment, "collective_mismatch")
    assert (mismatch.step, mismatch.ranks, hang.caused_by) == (5, (1,), mismatch.id)


def test_a_group_that_only_one_of_its_members_creates_is_a_deadlock(record, tmp_path):
    path = script(
        tmp_path,
        """
        if rank == 0:
            dist.new_group([0, 1])
        dist.barrier()
        """,
    )
    hang = only_hang(record(path, ranks=2, until=has("hang")))
    assert [(w["op"], w["absent"]) for w in hang.evidence["waits"]] == [
        ("new_group", [1]),
        ("barrier", [0]),
    ]


def test_a_rank_that_never_joins_is_named(record, tmp_path):
    path = script(
        tmp_path,
        """
        if rank == 1:
            time.sleep(3600)
        dist.init_process_group("gloo")
        """,
        joins=False,
    )

    def names_it(run):
        return any(hang.ranks == (1,) for hang in of_kind(run, "hang"))

    hang = only_hang(record(path, ranks=2, settings={"hang_timeout": 2}, until=names_it))
    awaited = hang.evidence["awaited"]
    assert (awaited["op"], awaited["site"]) == (
        "init_process_group",
        site(path, "init_process_group"),
    )
    assert (awaited["absent"], causes(hang)) == ([1], ["never_joined"])


def test_a_hang_at_the_hard_limit_resolves_when_the_rank_comes(record, tmp_path):
    path = script(
        tmp_path,
        """
        net = DDP(model)
        train(net)
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.05)
        train(net)
        """,
    )

    def release_once_named(run):
        if any((hang.step, hang.ranks) == (2, (1,)) for hang in of_kind(run, "hang")):
            (tmp_path / "go").touch()

    recorded = record(path, ranks=2, settings={"hang_timeout": 2}, until=release_once_named)
    hangs = of_kind(recorded.assessment, "hang")
    assert hangs and all(hang.resolved for hang in hangs)
    assert recorded.assessment.status == "finished"


def test_ranks_that_wait_for_one_that_works_beside_its_own_collective_are_not_hung(
    record, tmp_path
):
    path = script(
        tmp_path,
        """
        net = DDP(model)
        train(net)
        value = torch.ones(1)
        if rank == 0:
            work = dist.all_reduce(value, async_op=True)
            wait_until_logged('"type":"stall"', 2)
            time.sleep(5)  # long enough for a false proof
            dist.send(torch.ones(1), dst=1)
            work.wait()
        else:
            dist.recv(torch.ones(1), src=0)
            dist.all_reduce(value)
        train(net)
        """,
    )
    recorded = record(path, ranks=2)
    assert recorded.events("stall", rank=1)[-1].pending[0].op == "recv"
    assert recorded.alarms == []
