"""Updates that no torch optimizer's hook shows are steps, and nothing else is."""

import json
import sys
from pathlib import Path

import pytest
import torch

from tracker.logs.arrays import unpack

JOB = Path(__file__).with_name("jobs") / "manual_updates.py"
STYLES = [
    *("in_place", "through_data", "assigned", "accumulated", "adversarial"),
    *("bare", "bare_head", "autograd_grad", "loader", "freed", "perturbed"),
]

RPC = """
import json, os, sys, torch
from torch.distributed import autograd, rpc
from torch.distributed.optim import DistributedOptimizer

def remote_weight():
    return torch.ones(1, requires_grad=True)

def scale(weight, x):
    return weight.local_value() * x

rank = int(os.environ["RANK"])
options = rpc.TensorPipeRpcBackendOptions(_transports=["shm"], _channels=["basic"])
rpc.init_rpc(f"peer{rank}", rank=rank, world_size=2, rpc_backend_options=options)
if rank == 0:
    torch.manual_seed(0)
    model, far = torch.nn.Linear(6, 1), rpc.remote("peer1", remote_weight)
    near = [rpc.RRef(p) for p in model.parameters()] if sys.argv[1] == "own" else []
    optimizer, losses = DistributedOptimizer(torch.optim.SGD, [*near, far], lr=0.05), []
    for step in range(1, 15):
        x = torch.randn(16, 6) * (torch.nan if step == 8 else 1)
        with autograd.context() as context:
            loss = rpc.rpc_sync("peer1", scale, (far, model(x))).square().mean()
            autograd.backward(context, [loss])
            optimizer.step(context)
        losses.append(loss.item())
    print("told", json.dumps({"losses": losses}))
rpc.shutdown()
"""


def told(output):
    return json.loads(output.partition("told ")[2].splitlines()[0])


@pytest.mark.parametrize("style", STYLES)
def test_each_update_is_a_step_with_the_scripts_own_figures(record, style):
    run = record(JOB, style)
    steps, computed = run.events("step"), told(run.outputs[0])

    assert [step.step for step in steps] == list(range(1, 13))
    assert [step.loss for step in steps] == pytest.approx(computed["losses"], rel=1e-5)
    assert [step.grad_norm for step in steps] == pytest.approx(computed["grad_norms"], rel=1e-5)
    assert sorted(unpack(steps[-1].norms, "<f4")) == pytest.approx(computed["norms"], rel=1e-5)
    assert len({one.digest for one in (*run.events("baseline"), *steps)}) == 13
    assert run.assessment.findings == ()
    if style == "loader":
        assert [step.batch_number for step in steps] == list(range(1, 13))
        assert [save.step for save in run.events("saved")] == [12]


@pytest.mark.parametrize("style", ["in_place", "through_data", "bare"])
def test_a_nan_is_found_at_its_step_and_the_count_goes_on(record, style):
    run = record(JOB, style, env={"NAN_AT": "5"})

    assert [(alarm.kind, alarm.step) for alarm in run.alarms] == [("non_finite", 5)]
    assert len(run.events("step")) == 12


def test_replicas_that_update_by_hand_are_compared(record):
    run = record(JOB, "ddp", ranks=3, env={"DRIFTS": "2"})

    (alarm,) = run.alarms
    assert (alarm.kind, alarm.step, alarm.ranks) == ("replica_desync", 7, (2,))


def test_an_optimizer_that_only_clears_gradients_does_not_hide_the_updates(record):
    run = record(JOB, "unused_optimizer")
    last = run.events("step")[-1]

    assert last.job_step == 12
    assert last.loss == pytest.approx(told(run.outputs[0])["losses"][-1])


def test_attacks_and_saliency_maps_are_no_steps_and_make_no_rank(record):
    run = record(JOB, "no_updates")

    assert run.events("process") == []
    assert run.assessment.findings == ()


def test_each_model_that_a_sweep_trains_by_hand_is_a_run(scripts, cli):
    script = """
        import torch
        for rate in (0.1, 0.01):  # the first reaches the minimum at once, and moves no more
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 1)
            for _ in range(5):
                model.zero_grad()
                model(torch.ones(4)).square().sum().backward()
                for weight in model.parameters():
                    weight.data -= rate * weight.grad
    """
    cli("run", "--", sys.executable, scripts.write(script))

    assert cli.sql("SELECT steps FROM runs") == [{"steps": 5}] * 2
    assert len({run.events("baseline")[0].digest for run in scripts.runs}) == 1


def test_updates_that_cannot_be_seen_are_listed_as_not_checked(record, snapshot):
    run = record(JOB, "functional")

    assert run.assessment.coverage.not_checked == snapshot


@pytest.mark.parametrize("parameters", ["own", "remote"])
def test_a_distributed_optimizer_takes_steps(scripts, record, snapshot, parameters):
    run = record(scripts.write(RPC), parameters, ranks=2)
    steps = run.events("step")

    assert [s.loss for s in steps[:7]] == pytest.approx(told(run.outputs[0])["losses"][:7])
    assert {step.lr for step in steps} == {0.05}
    assert [(alarm.kind, alarm.step) for alarm in run.alarms] == [("non_finite", 8)]
    assert [event.message for event in run.events("warning")] == snapshot


@pytest.mark.parametrize(
    "style", ["in_place", "through_data", "accumulated", "loader", "no_updates"]
)
def test_the_count_is_right_when_values_come_late(record, style):
    run = record(JOB.with_name("late.py"), "passes", JOB, style, env={"TRACKER_KERNEL": "torch"})
    steps, losses = run.events("step"), told(run.outputs[0])["losses"]

    assert [step.job_step or step.step for step in steps][-3:] == [10, 11, 12][: len(losses)]
    assert [step.loss for step in steps[-3:]] == pytest.approx(losses[-3:])
    assert run.alarms == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("style", ["in_place", "through_data", "accumulated", "loader"])
def test_updates_by_hand_on_a_gpu_are_counted(cli, style):
    output = cli("run", "--", "env", "DEVICE=cuda", sys.executable, JOB, style).stdout
    (last,) = cli.sql("SELECT job_step, loss FROM steps ORDER BY step DESC LIMIT 1")

    assert last == {"job_step": 12, "loss": pytest.approx(told(output)["losses"][-1])}
