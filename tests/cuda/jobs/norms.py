"""Train with clipping and `tracker.watch`. Marks steps 36-46 for the counters."""

import sys

import torch
from world import batch, network

device = torch.device("cuda", 0)
model, inputs = network(device), batch(device, 0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
torch.use_deterministic_algorithms(True)
if "watch" in sys.argv:
    import tracker

    tracker.watch(model, log="all", log_freq=21)

for step in range(1, 47):
    torch.cuda.profiler.start()
    optimizer.zero_grad()
    model(inputs).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step > 35:
        torch.cuda.profiler.stop()
