import pytest

from tests.support.scripts import TRAINING

RESUMES = """
import sys, torch, torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

def state():
    return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer)))

if sys.argv[2:]:
    checkpoint.load(loaded := state(), checkpoint_id=sys.argv[1])
    set_state_dict(model, optimizer, **loaded)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
checkpoint.save(state(), checkpoint_id=sys.argv[1])
"""


def test_the_step_that_makes_an_optimizers_state_for_a_checkpoint_is_none(
    scripts, record, tmp_path
):
    script = scripts.write(RESUMES)
    first = record(script, tmp_path / "saved")
    second = record(script, tmp_path / "saved", "resume")

    assert [(s.step, s.job_step) for s in second.events("step")] == [(1, 4), (2, 5), (3, 6)]
    assert second.events("baseline")[0].digest == first.events("step")[-1].digest
    assert second.alarms == []


def test_a_container_of_optimizers_shows_their_settings(scripts, record):
    script = """
        import torch

        class Container(torch.optim.Optimizer):
            def __init__(self, optimizers):
                self.optimizers = optimizers
                super().__init__([p for o in optimizers for p in o.param_groups[0]["params"]], {})

            def step(self):
                for optimizer in self.optimizers:
                    optimizer.step()

        model = torch.nn.Linear(4, 1)
        container = Container([torch.optim.Adam([p], lr=0.5) for p in model.parameters()])
        for _ in range(2):
            container.zero_grad()
            model(torch.randn(2, 4)).square().mean().backward()
            container.step()
    """
    run = record(scripts.write(script))

    assert [(s.job_step, s.lr) for s in run.events("step")] == [(1, 0.5), (2, 0.5)]
    assert run.events("settings")[0].kind == "Adam"
    assert run.alarms == []


@pytest.mark.parametrize("steps", [3, 9, 10])
def test_a_kill_loses_no_step_to_an_optimizer_that_steps_now_and_then(scripts, record, steps):
    script = """
        import os, sys, torch
        a, b = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        first, second = (torch.optim.SGD(part.parameters(), 0.1) for part in (a, b))
        for step in range(1, int(sys.argv[1]) + 1):
            b(a(torch.randn(2))).square().sum().backward()
            first.step(), first.zero_grad()
            if step % 5 == 0:
                second.step(), second.zero_grad()
        os.kill(os.getpid(), 9)
    """
    run = record(scripts.write(script), steps, until=lambda run: False)

    assert [step.step for step in run.events("step")] == list(range(1, steps + 1))
    assert run.events("step")[-1].optimizers == ([0, 1] if steps == 10 else None)
    assert steps < 5 or [alarm.kind for alarm in run.alarms] == ["crash"]


def test_an_optimizer_with_a_closure_shows_edits_and_loads_between_its_steps(scripts, record):
    script = """
        def closure():
            optimizer.zero_grad()
            model(torch.randn(2, 4)).square().mean().backward()

        for step in range(1, 7):
            if step == 3:
                model.bias.data += 1
            if step == 5:
                torch.save(model.state_dict(), "model.pt")
                model.load_state_dict(torch.load("model.pt"))
            optimizer.step(closure)
    """
    run = record(scripts.write(TRAINING, script))

    assert [step.step for step in run.events("step") if step.edited] == [3]
    assert [event.step for event in run.events("resumed")] == [5]
    assert run.alarms == []


def test_a_script_that_differentiates_can_still_be_compiled_by_torchscript(scripts, record):
    script = """
        @torch.jit.script
        def slope(x):
            torch.autograd.backward([x.sum()])
            return torch.autograd.grad([x.square().sum()], [x])[0]

        assert slope(torch.ones(1, requires_grad=True)) == 2
        train_step()
    """
    assert len(record(scripts.write(TRAINING, script)).events("step")) == 1
