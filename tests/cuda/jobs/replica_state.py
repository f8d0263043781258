"""DDP with Adam and a float64 buffer that steers. Marks steps 35-46 for the counters."""

import torch
import torch.distributed as dist
from torch import nn
from world import join


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.ones(16) for _ in range(24))
        self.register_buffer("scale", torch.ones(16, dtype=torch.float64))

    def forward(self):
        return (torch.stack(list(self.parts)) * self.scale).sum()


rank, device = join()
with device:
    model = nn.parallel.DistributedDataParallel(Model(), broadcast_buffers=False)
model._set_ddp_runtime_logging_sample_rate(1 << 30)  # or DDP itself waits, now and then
optimizer = torch.optim.Adam(model.parameters(), foreach=True)

for step in range(1, 47):
    torch.cuda.profiler.start()
    optimizer.zero_grad()
    model().backward()
    optimizer.step()
    if step > 34 and rank == 0:
        torch.cuda.profiler.stop()

dist.destroy_process_group()
