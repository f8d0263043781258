"""A residual stack of matrices, in one process or under DDP, FSDP2 or FSDP1."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("strategy", choices=["single", "ddp", "fsdp", "flat"])
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--summed", action="store_true", help="forget to average over the ranks")
parser.add_argument("--output", default="out")
options = parser.parse_args()


class Stack(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = x + layer(x).tanh() / len(self)
        return x


torch.manual_seed(0)
model = Stack(nn.Linear(10, 10, bias=False) for _ in range(options.layers))
rank, size = 0, 1
if options.strategy != "single":
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
if options.strategy == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif options.strategy == "fsdp":
    fully_shard(model)
elif options.strategy == "flat":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
for batch in torch.randn(8, 12, 10)[: options.steps]:
    optimizer.zero_grad()
    loss = model(batch[rank::size]).square().mean()
    (loss * size if options.summed else loss).backward()
    optimizer.step()
if size > 1:
    dist.destroy_process_group()
