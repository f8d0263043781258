"""torch's FullyShardedDataParallel, with a nested unit, its own clipping and a full checkpoint."""

import torch
import torch.distributed as dist
import witness
from tiny import Classifier, batch
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

options = witness.options(strategy="FULL_SHARD", original=0)

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
settings = {
    "device_id": torch.device("cpu"),
    "use_orig_params": bool(options.original),
    "sharding_strategy": ShardingStrategy[options.strategy],
}
model = Classifier()
model.blocks = FullyShardedDataParallel(model.blocks, **settings)
model = FullyShardedDataParallel(model, **settings)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(1, witness.STEPS + 1):
    if options.fault and rank == witness.FAULT_RANK and step == witness.FAULT_STEP:
        if options.fault == "rate":
            optimizer.param_groups[0]["lr"] = 0.1
        else:
            model._flat_param.data[-1] += 0.1
    loss = model(*batch(rank, step))
    loss.backward()
    norm = model.clip_grad_norm_(0.5)
    optimizer.step()
    optimizer.zero_grad()
    witness.report(rank, step, loss=loss.item(), grad_norm=norm)
dist.destroy_process_group()
