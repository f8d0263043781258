"""What else one OneFlow process may do: `python oneflow_alone.py NAME` runs that function."""

import copy
import sys

import numpy as np
import oneflow as flow
from oneflow import nn
from witness import STEPS


def dtypes():
    """Weights that stay as they are, of sizes on both sides of a batch that the probe reads."""
    values = np.arange(1_100_000, dtype="float32") % 251 / 7 - 9
    model = nn.Linear(2, 2)
    for name in ("float32", "float16", "bfloat16", "float64"):
        for size in (0, 5, 3000, len(values)):
            tensor = flow.tensor(values[:size]).to(getattr(flow, name))
            model.register_parameter(f"{name}_{size}", nn.Parameter(tensor, requires_grad=False))
    turned = flow.tensor(values[:3000]).reshape(50, 60).T
    model.float32_turned = nn.Parameter(turned, requires_grad=False)
    optimizer = flow.optim.SGD([model.weight, model.bias], lr=0.1)
    model(flow.ones(1, 2)).sum().backward()
    optimizer.step()


def habits():
    """Two models, gradients that add up and are cleared by hand, a closure, and a resume."""
    maker = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    judge = copy.deepcopy(maker)
    making, judging = flow.optim.Adam(maker.parameters()), flow.optim.SGD(judge.parameters(), 0.1)
    making.load_state_dict(
        making.state_dict() | {"state": making.state_dict()["state"] | {"step": 100}}
    )

    def clear():
        for parameter in (*maker.parameters(), *judge.parameters()):
            parameter.grad = None

    def closure():
        with flow.enable_grad():
            (judge(flow.randn(3, 4)).sum() + 1).backward()

    for _ in range(STEPS):
        clear()
        for _ in range(2):
            judge(maker(flow.randn(3, 4))).mean().backward()
        making.step()
        clear()
        judging.step(closure)


def closure():
    """Its first pass is discarded, and the script edits the weights before step 3."""
    model = nn.Linear(4, 1)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)

    def evaluate():
        with flow.enable_grad():
            for _ in range(2):
                optimizer.zero_grad()
                (loss := model(flow.randn(3, 4)).square().mean()).backward()
        print(loss.item())

    for step in range(1, 6):
        if step == 3:
            with flow.no_grad():
                model.bias.add_(1)
        optimizer.step(evaluate)


def graph():
    class Training(nn.Graph):
        def __init__(self, model):
            super().__init__()
            self.model = model
            self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))

        def build(self, inputs):
            loss = self.model(inputs).square().mean()
            loss.backward()
            return loss

    flow.manual_seed(0)
    training = Training(nn.Sequential(nn.Linear(4, 2)))
    print([training(flow.ones(3, 4)).item() for _ in range(STEPS)])


def as_torch():
    flow.mock_torch.enable()
    import torch

    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.ones(3, 4)).square().mean().backward()
        optimizer.step()


for name in sys.argv[1:]:
    globals()[name]()
