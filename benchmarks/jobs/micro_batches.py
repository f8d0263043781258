"""Records many runs of three small models in one process, each under gradient accumulation.

Its argument is a JSON file that gives the arguments of `train` for each run's folder.
"""

import gc
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tracker.runners.probe import startup

BATCH, STEPS, WORDS = 42, 10, 1000


def build(name: str) -> tuple[nn.Sequential, Tensor, Tensor]:
    """A model, and the inputs and targets of all its steps."""
    rows = BATCH * STEPS
    if name == "regression":
        inputs = torch.randn(rows, 16)
        layers = [nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)]
        return nn.Sequential(*layers), inputs, inputs[:, :1].sin() + 1
    if name == "cnn":
        inputs = torch.randn(rows, 2, 6, 6)
        layers = [nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(64, 6)), inputs, inputs[:, 0, 0].argmax(1)
    words = (torch.rand(rows) ** 4 * WORDS).long()
    layers = [nn.Embedding(WORDS, 96), nn.LayerNorm(96), nn.Linear(96, 96), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(96, WORDS)), words, (words + 1) % WORDS


def train(
    model: str, precision: str, optimizer: str, seed: int, repeats: bool, splits: int, fault: str
) -> None:
    torch.manual_seed(seed)
    net, inputs, targets = build(model)
    dtype = torch.bfloat16 if precision == "bf16 weights" else torch.float32
    net.to(dtype)
    inputs, targets = (t.to(dtype) if t.is_floating_point() else t for t in (inputs, targets))
    criterion = F.mse_loss if targets.is_floating_point() else F.cross_entropy
    kind, lr = {"sgd": (torch.optim.SGD, 0.02), "adamw": (torch.optim.AdamW, 1e-3)}[optimizer]
    stepper = kind(net.parameters(), lr=lr * (1.01 if fault == "learning rate" else 1))
    if fault == "updates":
        _lengthen_updates(stepper)
    for step in range(STEPS):
        stepper.zero_grad()
        for rows in (torch.arange(BATCH) + (0 if repeats else step * BATCH)).chunk(splits):
            with torch.autocast("cpu", enabled=precision == "bf16 autocast"):
                loss = criterion(net(inputs[rows]), targets[rows]) / splits
            (loss * 1.01 if fault == "loss" else loss).backward()
        scaled = {"all gradients": net, "one layer": net[2]}.get(fault)
        if scaled:
            torch._foreach_mul_([p.grad for p in scaled.parameters() if p.grad is not None], 1.01)
        stepper.step()


def _lengthen_updates(stepper: torch.optim.Optimizer) -> None:
    """Within the optimizer's step, so that its settings do not show it."""
    parameters = stepper.param_groups[0]["params"]
    before: list[Tensor] = []

    def note(*_: object) -> None:
        before[:] = [parameter.detach().clone() for parameter in parameters]

    def lengthen(*_: object) -> None:
        for parameter, old in zip(parameters, before, strict=True):
            parameter.data += 0.01 * (parameter.data - old)

    stepper.register_step_pre_hook(note)
    stepper.register_step_post_hook(lengthen)


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_text())
    probe = startup.install(next(iter(plan)))
    for folder, settings in plan.items():
        probe.move_to(folder)
        train(**settings)
        gc.collect()  # or the probe would find the last run's model
        gc.freeze()
    probe.move_to(None)
