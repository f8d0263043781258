import re

import pytest

from tests.support.command_line import ROOT
from tests.support.scripts import TRAINING, warnings

OWN_UPDATE = """
import sys, torch, torch.distributed as dist, tracker

class Descent:
    lr = 0.001

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
watcher = tracker.watch(model, Descent())
for step in range(1, 7):
    model.zero_grad()
    loss = model(torch.full((3, 4), step + dist.get_rank() / 2)).square().mean()
    (loss * 8).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= 16
    with watcher.step(loss=loss, overflow=step == 2, scale=8), torch.no_grad():
        for parameter in model.parameters() if step != 2 else ():
            parameter -= Descent.lr * parameter.grad
        if sys.argv[1:] and (step, dist.get_rank()) == (4, 1):
            model.bias += 1
    print(loss.item())
"""


def test_a_loop_with_no_torch_optimizer_is_recorded(scripts, record):
    run = record(scripts.write(OWN_UPDATE), ranks=2)
    assert run.alarms == []
    steps = run.events("step", rank=1)
    assert [step.loss for step in steps] == list(map(float, run.outputs[1].split()))
    assert [step.overflow for step in steps] == [False, True, False, False, False, False]
    assert {(step.lr, step.scale) for step in steps} == {(0.001, 8)}
    digests = [event.digest for event in (*run.events("baseline"), *steps)]
    assert digests[0] != digests[1] == digests[2] != digests[3]
    assert run.assessment.coverage.parameters_compared == 2


def test_a_drift_in_such_a_loop_is_found(scripts, record):
    (finding,) = record(scripts.write(OWN_UPDATE), "drift", ranks=2).alarms
    assert (finding.kind, finding.step, finding.parameters) == ("replica_desync", 4, ("bias",))


def test_optimizers_within_a_marked_step_are_part_of_it(scripts, record):
    script = """
        import tracker
        masters = [parameter.detach().clone() for parameter in model.parameters()]
        parts = [torch.optim.SGD([master], lr=0.25) for master in masters]
        del optimizer
        watcher = tracker.watch(model, parts[0])
        for _ in range(12):
            model.zero_grad()
            model(torch.ones(2, 4)).exp().mean().backward()
            with watcher.step(grad_norm=torch.tensor(3.0)):
                for part, master, parameter in zip(parts, masters, model.parameters()):
                    master.grad = parameter.grad
                    part.step()
                    part.step()
                    parameter.data.copy_(master)
    """
    run = record(scripts.write(TRAINING, script))
    assert run.alarms == []
    assert [(s.step, s.lr, s.grad_norm) for s in run.events("step")] == [
        (step, 0.25, 3.0) for step in range(1, 13)
    ]
    assert [row.name for row in run.events("parameters")[-1].rows] == ["weight", "bias"]


@pytest.mark.parametrize(
    "before",
    [
        "tracker.watch(model, torch.nn.MSELoss(), log='all', log_freq=10)",
        "with contextlib.suppress(KeyError), tracker.watch(model, optimizer).step(): {}[0]",
    ],
    ids=["as in W&B", "after a step that raised"],
)
def test_steps_that_are_not_marked_are_still_recorded(scripts, record, before):
    script = scripts.write(TRAINING, "import contextlib, tracker", before, "train_step()\n" * 3)
    assert [step.step for step in record(script).events("step")] == [1, 2, 3]


def test_without_a_run_the_update_happens_and_the_user_is_told_once(scripts, snapshot):
    done = scripts.python("""
        import tracker
        watcher = tracker.watch(object())
        for step in range(2):
            with watcher.step():
                print(step)
    """)
    assert done.stdout.split() == ["0", "1"]
    assert warnings(done) == snapshot


def test_the_example_in_the_docs_records_its_steps(scripts, cli):
    page = (ROOT / "docs" / "frameworks.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    scripts.python(example)
    assert cli.sql("SELECT step, lr, loss > 0 AS has_loss FROM steps ORDER BY step") == [
        {"step": step, "lr": 0.1, "has_loss": True} for step in (1, 2, 3)
    ]
    assert cli.json("findings", "by-hand") == []
