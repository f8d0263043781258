import signal

import pytest

from tests.support.ranks import never, of_kind, script, site


def only_mismatch(recorded):
    (mismatch,) = of_kind(recorded.assessment, "collective_mismatch")
    return mismatch


def call_of(mismatch, rank):
    return next(call for call in mismatch.evidence["calls"] if rank in call["ranks"])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            "all_reduce(torch.ones(4, dtype=torch.int32 if odd else torch.float32))",
            {"dtype": "int32"},
        ),
        (
            "all_reduce(torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)",
            {"options": "max"},
        ),
    ],
)
def test_a_mismatch_that_gloo_completes_in_silence_is_found_late_in_a_run(
    record, tmp_path, call, expected
):
    path = script(
        tmp_path,
        f"""
        net = DDP(model)
        for step in range(1, 23):
            odd = (rank, step) == (2, 20)
            dist.{call}
            train(net)
        """,
    )
    mismatch = only_mismatch(record(path, ranks=3))
    assert (mismatch.step, mismatch.ranks) == (20, (2,))
    assert expected.items() <= call_of(mismatch, 2).items()
    assert {call["site"] for call in mismatch.evidence["calls"]} == {site(path, "all_reduce")}


def test_a_message_shorter_than_its_buffer_is_named_with_both_call_sites(record, tmp_path):
    path = script(
        tmp_path,
        """
        dist.recv(torch.ones(5), 0) if rank else dist.send(torch.ones(5), 1)
        for step in range(1, 9):
            if rank == 0:
                dist.send(torch.ones(3 if step == 6 else 8), dst=1)
            else:
                dist.recv(torch.ones(8), src=0)
            train(model)
        """,
    )
    mismatch = only_mismatch(record(path, ranks=2))
    assert mismatch.step == 6
    assert [(c["ranks"], c["op"], c["shape"], c["site"]) for c in mismatch.evidence["calls"]] == [
        ([0], "send", [3], site(path, "dst=1")),
        ([1], "recv", [8], site(path, "src=0")),
    ]


def test_a_mismatch_is_named_although_gloo_aborts_the_rank_before_it_can_speak(record, tmp_path):
    # Only a receiver can abort, so no race decides who dies.
    path = script(
        tmp_path,
        """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for step in range(1, 7):
            if rank == 0:
                dist.send(torch.ones(64 if step == 6 else 8), dst=1)
                while step == 6:
                    time.sleep(1)
            else:
                dist.recv(torch.ones(8), src=0)
            train(model)
        """,
    )

    def has_died(run):
        return any(member.exit_code == -signal.SIGABRT for member in run.members)

    recorded = record(path, ranks=2, until=has_died)
    mismatch, (crash,) = only_mismatch(recorded), of_kind(recorded.assessment, "crash")
    assert [call["shape"] for call in mismatch.evidence["calls"]] == [[64], [8]]
    assert (crash.ranks, crash.step, crash.caused_by) == ((1,), 6, mismatch.id)


def test_a_call_on_one_rank_that_meets_the_all_reduce_of_ddp_is_named(record, tmp_path):
    path = script(
        tmp_path,
        """
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        net = DDP(model)
        for step in range(1, 9):
            if (rank, step) == (0, 6):
                dist.all_reduce(torch.ones(1))
            train(net)
        """,
    )
    mismatch = only_mismatch(record(path, ranks=2, until=never))
    assert mismatch.step == 6
    assert call_of(mismatch, 0)["op"] == "all_reduce"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            "dist.all_to_all_single(torch.ones(n, 8), torch.ones(n, 8))",
            {"op": "all_to_all", "shape": [12, 8]},
        ),
        (
            "dist.all_to_all_single(torch.ones(10 + rank * 6), torch.ones(n + 5),"
            " [5 + rank * 3] * 2, [5 + n - 8, 8])",
            {"split": {"from": 1, "to": 0, "sent": 9, "expected": 5}},
        ),
        (
            "dist.gather(torch.ones(n), None if rank else [torch.ones(n), torch.ones(n)])",
            {"op": "gather", "options": "root 0", "shape": [12]},
        ),
        (
            "dist.scatter(torch.ones(n), [torch.ones(n)] * 2 if rank else None, src=1)",
            {"op": "scatter", "options": "root 1", "shape": [12]},
        ),
        (
            "dist.reduce_scatter(torch.ones(n), [torch.ones(n), torch.ones(n)])",
            {"op": "reduce_scatter", "shape": [12]},
        ),
        (
            "differentiable.all_to_all_single(torch.ones(n, 8), torch.ones(n, 8))",
            {"op": "all_to_all", "shape": [12, 8]},
        ),
    ],
    ids=["even", "split", "gather", "scatter", "reduce_scatter", "differentiable"],
)
def test_an_abort_over_sizes_is_a_mismatch_and_has_no_step_in_a_job_that_takes_none(
    record, tmp_path, call, expected
):
    path = tmp_path / "evaluate.py"
    path.write_text(
        f"""
import resource, torch, torch.distributed as dist, torch.distributed.nn.functional as differentiable
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dist.init_process_group("gloo")
rank = dist.get_rank()
for batch in range(1, 7):
    n = 12 if (batch, rank) == (4, 1) else 8
    {call}
dist.barrier()
"""
    )
    recorded = record(path, ranks=2, until=never)
    mismatch, (crash,) = only_mismatch(recorded), of_kind(recorded.assessment, "crash")
    assert (expected | {"site": "evaluate.py:8"}).items() <= (
        call_of(mismatch, 1) | mismatch.evidence
    ).items()
    assert (mismatch.step, crash.step, crash.caused_by) == (None, None, mismatch.id)


def test_an_abort_that_is_not_seen_to_be_a_mismatch_has_the_line_of_the_others(record, tmp_path):
    path = script(
        tmp_path,
        """
        import os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for step in range(1, 7):
            if (rank, step) == (1, 6):
                os.abort()
            dist.all_reduce(torch.ones(4))
            train(model)
        """,
    )
    run = record(path, ranks=2, until=never).assessment
    (crash,) = of_kind(run, "crash")
    assert (crash.ranks, crash.step, of_kind(run, "collective_mismatch")) == ((1,), 6, [])
    assert any(site(path, "all_reduce") in line for line in crash.evidence["details"])


def test_splits_that_change_at_every_call_are_quiet_and_hide_no_later_mismatch(record, tmp_path):
    path = script(
        tmp_path,
        """
        import random
        random.seed(0)
        for call in range(520):
            most = 3 if call < 60 else 30  # at first, a rank often repeats its own splits
            counts = [[random.randrange(most) for _ in range(size)] for _ in range(size)]
            sends, receives = counts[rank], [row[rank] for row in counts]
            tensors = torch.ones(sum(receives)), torch.ones(sum(sends))
            dist.all_to_all_single(*tensors, receives, sends)
        dist.all_to_all_single(torch.ones(6), torch.ones(6), *[[2, 2, 2]] * 2 * (rank > 0))
        for step in range(1, 7):
            odd = (rank, step) == (2, 5)
            dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM)
            train(model)
        """,
    )
    mismatch = only_mismatch(record(path, ranks=3))
    assert (mismatch.step, mismatch.ranks) == (5, (2,))


def test_calls_that_rightly_differ_between_ranks_and_steps_are_quiet(record, tmp_path):
    path = script(
        tmp_path,
        """
        net = DDP(model, find_unused_parameters=True)
        for step in range(1, 9):
            dist.all_reduce(torch.ones(step, 2).view(-1) if rank else torch.ones(step, 2))
            dist.all_gather_object([None] * size, "x" * 100 * rank)
            dist.gather(torch.ones(2), [torch.ones(2)] * size if rank == 0 else None)
            sizes = [1 + rank] * size
            dist.all_to_all_single(torch.ones(6), torch.ones(sum(sizes)), [1, 2, 3], sizes)
            if rank == 0:
                for _ in range(2):
                    dist.recv(torch.ones(step))
            else:
                dist.send(torch.ones(step), dst=0)
            dist.monitored_barrier()
            dist.reduce_scatter(torch.ones(2), [torch.ones(2) for _ in range(size)])
            dist.broadcast(torch.ones(step), src=step % size)
            train(net)
        with net.join():
            for _ in range(2 + rank):
                train(net)
        dist.all_reduce(torch.ones(77))
        """,
    )
    recorded = record(path, ranks=3, until=never)
    assert recorded.codes == [0, 0, 0], recorded.outputs
    assert of_kind(recorded.assessment, "collective_mismatch") == []
    # The count of each call is the Flight Recorder's, whatever was sent and received before it.
    for rank in range(3):
        last = recorded.events("collectives", rank)[-1].entries
        (entry,) = [entry for entry in last if entry.shape == [77]]
        assert recorded.events("call", rank)[-1].seq == entry.seq


@pytest.mark.parametrize(
    ("ranks", "length"),
    [
        (2, "19 if (step, rank) == (9, 1) else 12"),
        (3, "(12, 19)[(step + ((step, rank) == (9, 1))) % 2]"),  # each has gathered both before
    ],
    ids=["tie", "varying"],
)
def test_a_gather_of_unequal_lengths_names_the_odd_rank(record, tmp_path, ranks, length):
    path = script(
        tmp_path,
        f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for step in range(1, 12):
            marks = torch.ones({length})
            dist.all_gather([torch.empty_like(marks) for _ in range(size)], marks)
            train(model)
        """,
    )
    mismatch = only_mismatch(record(path, ranks=ranks, until=never))
    assert (mismatch.step, mismatch.ranks) == (9, (1,))
