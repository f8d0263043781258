"""Accelerate's local SGD, in a job that ends before it first averages the weights."""

import torch
from accelerate import Accelerator
from accelerate.local_sgd import LocalSGD

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
torch.manual_seed(accelerator.process_index)
with LocalSGD(accelerator, model, local_sgd_steps=100) as local_sgd:
    for _ in range(12):
        accelerator.backward(model(torch.randn(4, 8)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        local_sgd.step()
accelerator.end_training()
