"""DDP with a DataLoader, clipping, a schedule and a checkpoint, in Python 3.9 and torch 2.1."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from witness import FAULT_RANK, FAULT_STEP, STEPS, options, report

BATCH = 4

fault = options().fault
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
inputs = torch.randn(BATCH * STEPS * dist.get_world_size(), 6)
samples = TensorDataset(inputs, inputs[:, :3].argmax(1))
layers = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

for step, (batch, labels) in enumerate(
    DataLoader(samples, BATCH, sampler=DistributedSampler(samples)), 1
):
    if fault and (rank, step) == (FAULT_RANK, FAULT_STEP):
        if fault == "crash":
            raise ValueError("a bad batch")
        layers[2].bias.data += 0.01
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(batch), labels)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    report(rank, step, loss=loss.item(), grad_norm=norm, lr=schedule.get_last_lr()[0])
    optimizer.step()
    schedule.step()
    if step == STEPS // 2:
        torch.save(layers.state_dict(), f"weights-{rank}.pt")
        layers.load_state_dict(torch.load(f"weights-{rank}.pt"))

dist.barrier()
dist.destroy_process_group()
