import torch
from torch import nn

from runners.probe.models.state import buffers_of, state_of


def test_buffers_have_the_names_of_the_unwrapped_model() -> None:
    model = nn.Sequential(nn.BatchNorm1d(2), nn.InstanceNorm1d(2))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model[1].register_buffer("shared", model[0].get_buffer("running_var"))

    found = buffers_of(nn.DataParallel(model))

    assert [one.name for one in found] == [name for name, _ in model.named_buffers()]
    assert [one.name for one in found if not one.is_persistent] == ["cache"]


def test_state_is_listed_by_position_and_key_and_left_as_it_is() -> None:
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    model.bias.grad = torch.ones(2)
    optimizer.step()
    optimizer.state[model.bias]["factors"] = [torch.eye(2), None, {"inverse": torch.eye(2)}]

    found = state_of(optimizer, list(model.parameters()))

    keys = ["exp_avg", "exp_avg_sq", "factors.0", "factors.2.inverse", "step"]
    assert [(one.position, one.key) for one in found] == [(1, key) for key in keys]
    assert len(optimizer.state) == 1
