"""A model with buffers, under optimizers that are written by hand and may be written wrongly."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

traits = set(sys.argv[1:])
WIDTH, BATCH = 32, 64
rank, world = 0, 1
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()


class Adam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.003, "betas": (0.9, 0.999), "eps": 1e-8})

    @torch.no_grad()
    def step(self):
        beta = 0.99 if "wrong_beta" in traits else 0.999
        for weight in self.param_groups[0]["params"]:
            zeros = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
            state = self.state[weight] = self.state[weight] or zeros | {"step": 0}
            state["step"] = count = state["step"] + 1
            shares, corrections = (0.1, 1 - beta), (1 - 0.9**count, 1 - beta**count)
            if "debiased" in traits:  # the same updates, from moments that need no correction
                shares, corrections = (0.1 / corrections[0], (1 - beta) / corrections[1]), (1, 1)
            mean = state["exp_avg"].lerp_(weight.grad, shares[0]) / corrections[0]
            square = state["exp_avg_sq"].lerp_(weight.grad**2, shares[1]) / corrections[1]
            weight -= 0.003 * mean / (square.sqrt() + 1e-8)


def orthogonalised(matrix):
    x = matrix.bfloat16()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            update = state.lerp_(weight.grad, 0.05)
            if weight.dim() == 1:
                weight -= update
            elif not isinstance(weight, DTensor):
                weight -= 0.01 * orthogonalised(update)
            elif "per_shard" in traits:
                weight.to_local().sub_(0.01 * orthogonalised(update.to_local()))
            else:
                whole = orthogonalised(update.full_tensor())
                weight -= 0.01 * distribute_tensor(whole, weight.device_mesh, weight.placements)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 0.9 ** torch.arange(16.0), persistent=False)
        momentum = 0.3 if "other_momentum" in traits else 0.1
        self.norm = nn.BatchNorm1d(16, momentum=momentum, affine=False)
        layers = [nn.Linear(16, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
        self.layers = nn.Sequential(*layers, nn.Linear(WIDTH, 8))

    def forward(self, x):
        self.norm(x)  # for its statistics alone, so that a split batch changes no gradient
        return self.layers(x * self.frequencies)


torch.manual_seed(0)
model = Net()
if "emptied" in traits:
    model.frequencies.fill_(1)
if "fsdp" in traits:
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
kind = Muon if "muon" in traits else Adam if "own" in traits else None
optimizer = kind(model.parameters()) if kind else torch.optim.Adam(model.parameters(), 0.003)
wrapped = nn.parallel.DistributedDataParallel(model) if "ddp" in traits else model
for batch in torch.randn(4, BATCH, 16):
    inputs = batch.chunk(world)[rank]
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled="bf16" in traits):
        loss = F.cross_entropy(wrapped(inputs), inputs[:, :8].argmax(1))
    loss.backward()
    optimizer.step()
