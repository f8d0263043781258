"""The tagger under torch's first FSDP, with a unit for each block."""

import tagger
import torch
import torch.distributed as dist
import witness
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

options = witness.options(strategy="FULL_SHARD", original=0, precision="fp32", frozen=0)

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
settings = {}
if options.strategy == "HYBRID_SHARD":
    mesh = init_device_mesh("cpu", (2, ranks // 2))
    replicas = mesh.get_group(0)
    if options.fault == "unreduced":
        replicas, _ = dist.new_subgroups(1)
    settings["process_group"] = mesh.get_group(1), replicas
if options.precision == "bf16":
    settings["mixed_precision"] = MixedPrecision(torch.bfloat16)
plain = tagger.Tagger()
plain.blocks[0].down.requires_grad_(not options.frozen)
model = FullyShardedDataParallel(
    plain,
    auto_wrap_policy=ModuleWrapPolicy([tagger.Block]),
    device_id=torch.device("cpu"),
    use_orig_params=bool(options.original),
    sharding_strategy=ShardingStrategy[options.strategy],
    **settings,
)
# A flat parameter has one weight decay for all that is in it.
optimizer = torch.optim.AdamW(
    tagger.groups(model) if options.original else model.parameters(), 0.003
)

for step in range(1, witness.STEPS + 1):
    tagger.plant(options.fault, plain, step)
    for tokens, labels in tagger.batches(step, rank, ranks, 2):
        (tagger.loss_of(model(tokens), labels) / 2).backward()
    if options.fault == "own_norm":
        torch.nn.utils.clip_grad_norm_(model.parameters(), tagger.MAX_NORM)
    else:
        model.clip_grad_norm_(tagger.MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
