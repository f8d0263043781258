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
    ("budget", "thinned", "step"),
    [
        pytest.param({"TRACKER_DISK_BUDGET": "1KB"}, ("detail", "disk"), 21, id="disk"),
        pytest.param({"TRACKER_TIME_BUDGET": "1%"}, ("measures", "time"), 24, id="time"),
    ],
)
def test_a_drift_is_found_as_closely_as_the_budget_allows(
    record, tmp_path, snapshot, budget, thinned, step
):
    (tmp_path / "job.py").write_text(JOB)
    run = record(tmp_path / "job.py", ranks=2, env={"TRACKER_SIZE_CAP": "off"} | budget)
    [found] = [finding for finding in run.assessment.findings if finding.kind == "replica_desync"]
    assert (found.step, found.parameters) == (step, ("weight",))
    assert thinned in [(event.what, event.reason) for event in run.events("thinned")]
    assert len(run.assessment.coverage.not_checked) == 1
    assert found.summary == snapshot


def test_a_nan_on_a_step_that_is_not_measured_is_traced_to_its_rank_and_step(
    record, tmp_path, snapshot
):
    job = JOB.replace("step == 21 and", "False and").replace(
        "randn(8, 16)", "randn(8, 16) / ((step, dist.get_rank()) != (19, 1))"
    )
    (tmp_path / "job.py").write_text(job)
    (found,) = record(tmp_path / "job.py", ranks=2, env={"TRACKER_TIME_BUDGET": "1%"}).alarms
    assert (found.kind, found.step, found.ranks) == ("non_finite", 19, (1,))
    assert found.summary == snapshot
