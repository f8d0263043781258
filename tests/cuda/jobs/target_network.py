"""Train beside a target network that is refreshed at every step. Marks the last steps."""

import copy

import torch
from world import batch, network

device = torch.device("cuda", 0)
model = network(device)
target, x = copy.deepcopy(model), batch(device, 0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 81):
    torch.cuda.profiler.start()
    with torch.no_grad():
        goal = target(x)
    optimizer.zero_grad()
    (model(x) - goal).square().mean().backward()
    optimizer.step()
    target.load_state_dict(model.state_dict())
    if step > 66:
        torch.cuda.profiler.stop()
