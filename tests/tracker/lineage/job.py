"""Trains a little, and saves and loads checkpoints as the arguments say."""

import argparse
import os

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--load")
parser.add_argument("--save", nargs="*", default=[])
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--nan-at", type=int)
options = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
model[0].requires_grad_(False)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    fully_shard(model)
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
torch.manual_seed(options.seed + int(os.environ.get("RANK", 0)))


def save(path):
    state = model.state_dict()
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if "dcp" in path:
        dcp.save(state, checkpoint_id=path)
    elif "halves" in path:
        os.makedirs(path, exist_ok=True)
        for layer in "012":
            part = {key: value for key, value in state.items() if key.startswith(layer)}
            safetensors.torch.save_file(part, f"{path}/{layer}.safetensors")
        torch.save(optimizer.state_dict(), f"{path}/optimizer.pt")
    elif "headless" in path:
        torch.save({key: value for key, value in state.items() if key[0] != "2"}, path)
    elif path.endswith(".safetensors"):
        safetensors.torch.save_file(state, path)
    else:
        torch.save({"model": state, "options": options}, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)


if options.load and os.path.isdir(options.load):
    dcp.load(model.state_dict(), checkpoint_id=options.load)
elif options.load:
    model.load_state_dict(torch.load(options.load, weights_only=False)["model"])
for step in range(1, 7):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    if step == options.nan_at:
        model[2].bias.grad[0] = torch.nan
    optimizer.step()
    if step % 3 == 0:
        for path in options.save:
            save(path.format(step))
if dist.is_initialized():
    dist.destroy_process_group()
