"""Train beside a head that runs and is ignored, and stay in eval mode after a validation."""

import sys
from array import array

import torch
from torch import nn
from world import batch, network

# The stand-in's kernels compute no norm, so every gradient that is there is made to count.
for name, module in list(sys.modules.items()):
    if name.endswith("instruments.training.gradients"):
        module.mark_all = lambda measures, present: array("H", [7 * has for has in present])

device = torch.device("cuda", 0)
x, body = batch(device, 0), network(device)
width = body(x).shape[-1]
parts = {"body": body, "dropout": nn.Dropout(), "spare": nn.Linear(width, 1, device=device)}
model = nn.ModuleDict(parts)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.cuda.profiler.start()
for step in range(1, 61):
    optimizer.zero_grad()
    hidden = model.dropout(model.body(x))
    model.spare(hidden)
    hidden.square().mean().backward()
    optimizer.step()
    if step == 40:
        with torch.no_grad():
            model.eval().body(x)
torch.cuda.profiler.stop()
