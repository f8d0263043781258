"""Train some tensors with DDP, clipping and accumulation. Marks steps 35-46 for the counters."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from world import join

parser = argparse.ArgumentParser()
parser.add_argument("tensors", type=int)
parser.add_argument("--frozen", action="store_true", help="beside a large, frozen table")
parser.add_argument("--save", action="store_true")
args = parser.parse_args()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(1 << 20 if args.frozen else 4096, 16)
        self.words.requires_grad_(not args.frozen)
        dtypes = [torch.float32, torch.bfloat16]
        self.parts = nn.ParameterList(
            torch.ones(16, dtype=dtypes[n % 2]) for n in range(args.tensors - 1)
        )

    def forward(self, tokens):
        joined = [torch.cat(list(self.parts)[start::2]).sum() for start in (0, 1)]
        return self.words(tokens).sum() * sum(joined)


rank, device = join()
with device:
    model = nn.parallel.DistributedDataParallel(Model())
model._set_ddp_runtime_logging_sample_rate(1 << 30)  # or DDP itself waits, now and then
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.SGD(trained, lr=0.01, foreach=True)

for step in range(1, 47):
    torch.cuda.profiler.start()
    optimizer.zero_grad()
    for _ in range(1 if args.tensors > 1000 else 12):
        loss = model(torch.randint(64, (16,)).pin_memory().to(device, non_blocking=True))
        loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    if args.save and rank == 0 and step == 40:
        torch.save({"words.weight": model.module.words.weight}, "checkpoint.pt")
    loss.item()
    if step > 34 and rank == 0:
        torch.cuda.profiler.stop()

dist.destroy_process_group()
