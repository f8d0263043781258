"""Update the weights with no optimizer, in place or through `.data`."""

import sys

import torch
from world import batch, network

device = torch.device("cuda")
model = network(device)
inputs = batch(device, 0)
torch.cuda.set_sync_debug_mode("error")
for _ in range(20):
    model.zero_grad()
    model(inputs).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            (weight.data if sys.argv[1] == "data" else weight).sub_(weight.grad, alpha=0.01)
