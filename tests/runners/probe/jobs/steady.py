"""Trains past the first steps, and prints the probe's Python calls in each of the next."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIRST, COUNTED = 80, 32
kind = sys.argv[1]

model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
samples = TensorDataset(torch.randn(4096, 8), torch.randn(4096, 8))
sampler = None
if kind == "ddp":
    dist.init_process_group("gloo")
    model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(samples)
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
batches = iter(DataLoader(samples, 4, sampler=sampler))


def loss():
    inputs, targets = next(batches)
    return nn.functional.mse_loss(model(inputs), targets)


def step():
    optimizer.zero_grad()
    if kind == "scaled":
        for _ in range(2):
            scaler.scale(loss()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    else:
        loss().backward()
        optimizer.step()


def calls_in_a_step():
    """A reading of tensors counts as one, since its calls depend on the kernel at hand."""
    calls, reading = 0, None

    def note(frame, event, _):
        nonlocal calls, reading
        if event == "return" and frame is reading:
            reading = None
        elif event == "call" and reading is None and frame.f_code.co_filename.startswith(probe):
            calls += 1
            reading = frame if frame.f_code in readings else None

    sys.setprofile(note)
    step()
    sys.setprofile(None)
    return calls


startup = next(one for one in list(sys.modules.values()) if "INSTRUMENTS" in vars(one))
probe = os.path.dirname(startup.__file__)
dispatch = sys.modules[f"{startup.__package__}.checksums.dispatch"]
readings = dispatch.measure.__code__, dispatch.Replay.again.__code__
for _ in range(FIRST):
    step()
print("calls", *(calls_in_a_step() for _ in range(COUNTED)), flush=True)
if kind == "ddp":
    del model
    dist.barrier()
    dist.destroy_process_group()
