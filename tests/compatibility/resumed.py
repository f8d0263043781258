"""A sample's job that trains two models in turns, dies, and goes on from its checkpoint."""

import os

import torch

torch.manual_seed(0)
maker, judge = torch.nn.Linear(3, 2), torch.nn.Linear(2, 1)
models = torch.nn.ModuleDict({"maker": maker, "judge": judge})
optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (judge, maker)]
start = 2 if os.path.exists("step-2.pt") else 0
if start:
    models.load_state_dict(torch.load("step-2.pt"))
for step in range(start + 1, 7):
    if step == 4 and not start:
        raise ValueError("a bad batch")
    for target, optimizer in enumerate(optimizers):
        optimizer.zero_grad()
        (judge(maker(torch.randn(4, 3))) - target).square().mean().backward()
        optimizer.step()
    if step % 2 == 0:
        torch.save(models.state_dict(), "unfinished.pt")
        os.replace("unfinished.pt", f"step-{step}.pt")
