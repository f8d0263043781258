"""Real ranks under a budget, of which one drifts at step 21."""

import pytest

JOB = """
import sys, torch, torch.distributed as dist

# What measuring costs depends on the machine, so the stride that follows from it is fixed.
from tracker.runners.probe.instruments.budget import strides, thinning

strides.stride_for = lambda needed, current: 8
thinning.ALARM_STEPS = thinning.ALARM_S = 0  # and so does the step at which an alarm is heard

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 34):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    if step == 21 and dist.get_rank() == 1:
        model.module.weight.data[2, 3] += 1e-3
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("budget", "when"),
    [
        ({"TRACKER_DISK_BUDGET": "1KB"}, "at step 21"),
        ({"TRACKER_TIME_BUDGET": "1%"}, "between steps 17 and 24"),
    ],
)
def test_a_drift_is_found_as_closely_as_the_budget_allows(record, tmp_path, budget, when):
    (tmp_path / "job.py").write_text(JOB)
    run = record(tmp_path / "job.py", ranks=2, env={"TRACKER_SIZE_CAP": "off"} | budget).assessment
    [found] = [finding for finding in run.findings if finding.kind == "replica_desync"]
    assert when in found.summary
    assert found.parameters == ("weight",)
    assert any("budget" in gap for gap in run.coverage.not_checked)


def test_a_nan_on_a_step_that_is_not_measured_is_traced_to_its_rank_and_step(record, tmp_path):
    job = JOB.replace("step == 21 and", "False and").replace(
        "randn(8, 16)", "randn(8, 16) / ((step, dist.get_rank()) != (19, 1))"
    )
    (tmp_path / "job.py").write_text(job)
    (found,) = record(tmp_path / "job.py", ranks=2, env={"TRACKER_TIME_BUDGET": "1%"}).alarms
    assert (found.kind, found.step, found.ranks) == ("non_finite", 19, (1,))
    assert "By step 24, weight and bias held NaN" in found.summary
