"""A small classifier, with options for the ways in which two runs of it can differ."""

import argparse
import os
from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
numbers = {"steps": 4, "seed": 0, "width": 24, "accumulate": 1, "lr": 0.1, "decay": 0.0}
numbers |= {"dropout": 0.0, "clip": 0.0, "scale": 0.0, "error": 0.0, "from": 1, "stop": 0}
for name, default in numbers.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
parser.add_argument("traits", nargs="*")
args = parser.parse_args()
traits, start = set(args.traits), getattr(args, "from")

torch.manual_seed(0)
features = torch.randn(32 * max(args.steps, 1), 12)
data = TensorDataset(features, features[:, :8].argmax(1))
torch.manual_seed(args.seed)
names = ["a", "b", "c"] if "renamed" in traits else ["stem", "body", "head"]
layers = [nn.Linear(12, args.width), nn.Linear(args.width, args.width), nn.Linear(args.width, 8)]
activation = nn.ReLU if "relu" in traits else nn.SiLU if "silu" in traits else nn.Tanh
parts = [(names[0], layers[0]), ("act", activation()), ("drop", nn.Dropout(args.dropout))]
parts += [(f"norm{n}", nn.LayerNorm(args.width)) for n in range(6 * ("normed" in traits))]
parts += [(names[1], layers[1]), ("act2", activation())] * ("shallow" not in traits)
model = nn.Sequential(OrderedDict([*parts, (names[2], layers[2])]))
if "other_ends" in traits:
    model.stem, model.head = nn.Linear(12, args.width, bias=False), nn.Linear(args.width, 11)
if "spare" in traits:
    model.spare = nn.Parameter(torch.randn(3))
if "frozen" in traits:
    layers[0].requires_grad_(False)

rank, world = 0, 1
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
if "ddp" in traits:
    model = nn.parallel.DistributedDataParallel(model)
    if "compressed" in traits:
        model.register_comm_hook(None, fp16_compress_hook)
if "fsdp1" in traits:
    model = FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        device_mesh=init_device_mesh("cpu", (world,)),
        use_orig_params="named" in traits,
    )
if "fsdp2" in traits:
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
held = list(model.parameters())[: -2 if "forgotten" in traits else None]
kind = torch.optim.AdamW if "adam" in traits else torch.optim.SGD
optimizer = kind(held, lr=args.lr, weight_decay=args.decay)
scaler = torch.amp.GradScaler("cpu", init_scale=args.scale or 1.0, enabled=bool(args.scale))
sampler = DistributedSampler(data, world, rank, shuffle="shuffled" in traits)
batches = iter(DataLoader(data, 32 // world // args.accumulate, sampler=sampler))
if "partitioned" in traits:
    import tracker

    watcher = tracker.watch(model, optimizer)
if "peeks" in traits:
    next(iter(DataLoader(data, 5)))
if "sliced" in traits:
    batches = (data[list(indices)] for indices in torch.tensor(list(sampler)).split(32 // world))

for step in range(1, args.steps + 1):
    if "uncleared" not in traits:
        model.zero_grad()
    for _ in range(args.accumulate):
        inputs, labels = next(batches)
        with torch.autocast("cpu", enabled="bf16" in traits):
            loss = F.cross_entropy(model(inputs), labels)
        if step == 3 and "parted" in traits:
            loss = loss + 0.006 * loss.detach()
        scaler.scale(loss / (1 if "summed" in traits else args.accumulate)).backward()
    if step >= start and args.error:
        layers[1].weight.grad *= 1 + args.error
    # What rounding did to a correct ResNet-50: one unit switches, and a step later many have.
    if step == 2 and "switched" in traits:
        layers[1].weight.grad[::2] *= 1.03
    if step == 3 and "parted" in traits:
        layers[1].weight.grad[::2] *= 1.3
    if step == start and "slower" in traits:
        optimizer.param_groups[0]["lr"] /= 2
    if "own_norm" in traits:
        shards = [parameter.grad.to_local() for parameter in held]
        norm = torch.cat([shard.flatten() for shard in shards]).norm()
        torch._foreach_mul_(shards, min(1.0, args.clip / norm.item()))
    elif "own_total_norm" in traits:
        norm = nn.utils.get_total_norm([parameter.grad.to_local() for parameter in held])
        nn.utils.clip_grads_with_norm_(held, args.clip, norm)
    elif args.clip:
        nn.utils.clip_grad_norm_(model.parameters(), args.clip)
    if "partitioned" in traits:
        gradients = [parameter.grad for parameter in held]
        model.zero_grad()
        with watcher.step(), torch.no_grad():
            torch._foreach_add_(held, gradients, alpha=-args.lr)
        continue
    scaler.step(optimizer)
    scaler.update()
    if step == args.stop and "poisoned" in traits:
        layers[0].bias.data[0] = torch.nan
    elif step == args.stop:
        assert "crashes" not in traits
        break

if "evaluates" in traits:
    with torch.no_grad():
        layers[1].weight *= 1.01 if "miscalibrated" in traits else 1
        model.eval()(features)
