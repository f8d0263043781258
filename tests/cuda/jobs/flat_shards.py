"""FSDP1, whose shards end within a parameter. Its updates may not make the host wait."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from world import batch, join, network

rank, device = join()
model = FullyShardedDataParallel(network(device), device_id=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    model(batch(device, 2 * step + rank)).square().mean().backward()
    torch.cuda.set_sync_debug_mode("error" if step else "default")
    optimizer.step()
    torch.cuda.set_sync_debug_mode("default")
    optimizer.zero_grad()
dist.destroy_process_group()
