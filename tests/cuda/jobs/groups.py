"""Reduce over two groups and gather in each step. With a fault, rank 1 goes wrong at step 7."""

import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from world import batch, join, network

rank, device = join()
groups = [dist.new_group(), dist.new_group()]
model = torch.nn.parallel.DistributedDataParallel(network(device))
optimizer = torch.optim.AdamW(model.parameters())

for step in range(1, 13):
    fault = sys.argv[1] if (rank, step) == (1, 7) else None
    optimizer.zero_grad()
    outputs = model(batch(device, 100 * step + rank))
    loss = outputs.square().mean()
    loss.backward()
    total = loss.detach().clone()
    for group in reversed(groups) if fault == "order" else groups:
        dist.all_reduce(total, group=group)
    for group in reversed(groups) if fault == "order-in-c++" else groups:
        total = functional.wait_tensor(functional.all_reduce(total, "sum", group))
    scores = outputs.detach()[: 5 if fault == "size" else 8].flatten()
    dist.all_gather_into_tensor(scores.new_empty(2 * len(scores)), scores)
    dist.all_gather([total.new_empty(3), total.new_empty(5)], total.new_empty(3 + 2 * rank))
    dist.all_reduce(total, dist.ReduceOp.MAX if fault == "reduction" else dist.ReduceOp.SUM)
    optimizer.step()
    total.item()

dist.destroy_process_group()
