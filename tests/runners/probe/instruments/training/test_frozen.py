"""Real ranks beside a frozen table of 64 MiB, which is not read at every step."""

import textwrap

import pytest

JOB = """
import sys, torch, torch.distributed as dist
from tracker.runners.probe.backends import torch_tensors

read, measure = [], torch_tensors.measure
torch_tensors.measure = lambda tensors, replay: (
    read.append(any(one is not None and one.numel() > 1000 for one in tensors))
    or measure(tensors, replay)
)
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
table = torch.nn.Embedding.from_pretrained(torch.ones(1 << 20, 16))
model = torch.nn.Sequential(table, torch.nn.Linear(16, 4))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
frozen = table.weight
for step in range(1, 71):
    optimizer.zero_grad()
    model(torch.arange(8) + 8 * rank + step).square().mean().mul(1 + rank).backward()
    with torch.no_grad():
{edit}
    optimizer.step()
print("read", sum(read))
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture
def edited(record, tmp_path):
    def run(edit):
        (tmp_path / "job.py").write_text(JOB.format(edit=textwrap.indent(edit, " " * 8)))
        return record(tmp_path / "job.py", ranks=2)

    return run


def test_it_is_read_in_the_first_steps_then_rarely_and_the_coverage_says_so(edited):
    run = edited("pass")
    assert run.outputs[0].split() == ["read", str(len([*range(9), 16, 32, 64]))]
    assert run.alarms == [] and run.assessment.coverage.steps_compared == 70
    assert [(e.what, e.step, e.every) for e in run.events("thinned")] == [("frozen", 9, 32)]
    assert len(run.assessment.coverage.not_checked) == 1


@pytest.mark.parametrize(("target", "first", "last"), [("frozen", 41, 41), ("frozen.data", 33, 64)])
def test_a_change_on_one_rank_is_placed_as_closely_as_is_known(
    edited, snapshot, target, first, last
):
    run = edited(f"if (rank, step) == (1, 41): {target}[-1] += 1")
    assert [one for step in run.events("step", 1) for one in step.changed] == [(0, first, last)]
    (found,) = run.alarms
    assert (found.kind, found.step, found.parameters) == ("replica_desync", last, ("0.weight",))
    assert found.summary == snapshot


def test_a_change_that_one_rank_makes_and_broadcasts_is_no_alarm(edited):
    run = edited(
        "if step in (41, 67):\n"
        "    if rank == 0: frozen[-1] += 1\n"
        "    dist.broadcast(frozen.data, 0)"
    )
    assert run.alarms == []
    assert run.outputs[0].split() == ["read", str(len([*range(9), 16, 32, *range(64, 71)]))]
