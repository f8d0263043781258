"""Keep something of each step on the GPU."""

import torch
from world import WIDTH, network

device = torch.device("cuda")
model = network(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
kept = []
for _step in range(70):
    optimizer.zero_grad()
    model(torch.ones(8, WIDTH, device=device)).square().mean().backward()
    optimizer.step()
    kept.append(torch.empty(1 << 20, dtype=torch.uint8, device=device))
