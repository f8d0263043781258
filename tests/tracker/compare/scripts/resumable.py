"""Trains with dropout, shuffling and a schedule, and can stop, resume and forget things."""

import argparse
import copy
import os
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
defaults = {"steps": 14, "stop": 0, "save": 0, "path": "", "dropout": 0.2}
for name, default in defaults.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
parser.add_argument("traits", nargs="*")
args = parser.parse_intermixed_args()
traits, EPOCH = set(args.traits), 5
if "fsdp" in traits:  # slow to import
    from torch.distributed.checkpoint import load, save
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

rank, world = 0, 1
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
features = torch.randn(24 * EPOCH, 12, generator=torch.Generator().manual_seed(0))
data = TensorDataset(features, features[:, :8].argmax(1))
sampler = DistributedSampler(data, world, rank)


def build():
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(16) if "batchnorm" in traits else nn.Identity()
    layers = [nn.Linear(12, 16), norm, nn.Tanh(), nn.Dropout(args.dropout), nn.Linear(16, 16)]
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(16, 8))
    model[4].bias.requires_grad_(False)
    if "fsdp" in traits:
        fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    if "sgd" in traits:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.7)


def batches(position):
    while True:
        sampler.set_epoch(position // EPOCH)
        loader = DataLoader(data, 24 // world, sampler=sampler, generator=torch.Generator())
        yield from islice(loader, position % EPOCH, None)
        position += EPOCH - position % EPOCH


def checkpoint(step, model, optimizer, scheduler):
    state = {"step": step, "scheduler": scheduler.state_dict(), "rng": torch.get_rng_state()}
    if "fsdp" in traits:
        shards = get_state_dict(model, optimizer)
        save(dict(zip(("model", "optimizer"), shards, strict=True)), checkpoint_id=f"{args.path}.d")
    else:
        state |= {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    if rank == 0 and args.path and "in_memory" not in traits:
        torch.save(state, args.path)
    if world > 1:
        dist.barrier()
    return copy.deepcopy(state)


def restore(state, model, optimizer, scheduler):
    if "fsdp" in traits:
        shards = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        load(shards, checkpoint_id=f"{args.path}.d")
        kept = {} if "no_optimizer" in traits else shards["optimizer"]
        set_state_dict(model, optimizer, model_state_dict=shards["model"], optim_state_dict=kept)
    else:
        lost = "running" if "no_buffers" in traits else "." if "no_weights" in traits else "?"
        model.load_state_dict({k: v for k, v in state["model"].items() if lost not in k}, False)
        if "no_optimizer" in traits:
            state["optimizer"]["state"] = {}
        if "half_optimizer" in traits:
            for own in state["optimizer"]["state"].values():
                own["exp_avg"] = own["exp_avg"].bfloat16()
        optimizer.load_state_dict(state["optimizer"])
    if "no_scheduler" not in traits:
        scheduler.load_state_dict(state["scheduler"])
    if "no_rng" not in traits:
        torch.set_rng_state(state["rng"])
    return state["step"]


def train(parts, first, last):
    model, optimizer, scheduler = parts
    is_ddp = world > 1 and "fsdp" not in traits
    wrapped = nn.parallel.DistributedDataParallel(model) if is_ddp else model
    stream, state = batches(0 if "no_position" in traits else first), None
    for step in range(first + 1, last + 1):
        inputs, labels = next(stream)
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled="bf16" in traits):
            loss = F.cross_entropy(wrapped(inputs), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step == (args.save or args.stop):
            state = checkpoint(step, *parts)
    return state


parts = build()
if "loads" in traits:
    train(parts, restore(torch.load(args.path), *parts), args.steps)
else:
    state = train(parts, 0, args.stop or args.steps)
if "goes_on" in traits:
    old, parts = parts, build()
    state = state if "in_memory" in traits else torch.load(args.path)
    train(parts, restore(state, *parts), args.steps)
