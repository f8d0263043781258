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

    assert [(s["step"], s["job_step"]) for s in second.events("step")] == [(1, 4), (2, 5), (3, 6)]
    assert second.events("baseline")[0]["digest"] == first.events("step")[-1]["digest"]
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

    assert [(s["job_step"], s["lr"]) for s in run.events("step")] == [(1, 0.5), (2, 0.5)]
    assert run.events("settings")[0]["kind"] == "Adam"
    assert run.alarms == []
