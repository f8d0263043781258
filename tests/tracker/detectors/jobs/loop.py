"""The plain training loop that the other jobs vary. Each job runs the function named in argv."""

import os
import sys
from collections import OrderedDict

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

FEATURES, WIDTH, CLASSES, BATCH = 10, 24, 4, 8
KEPT = []  # a DDP model that is freed while its group closes can deadlock


def network(seed=0):
    torch.manual_seed(seed)
    layers = OrderedDict(
        stem=nn.Linear(FEATURES, WIDTH),
        norm=nn.LayerNorm(WIDTH),
        act=nn.Tanh(),
        head=nn.Linear(WIDTH, CLASSES),
    )
    return nn.Sequential(layers)


def ddp(model, **options):
    KEPT.append(nn.parallel.DistributedDataParallel(model, **options))
    return KEPT[-1]


def batch(step, shard=None):
    shard = rank() if shard is None else shard
    inputs = torch.randn(
        BATCH, FEATURES, generator=torch.Generator().manual_seed(step * 99 + shard)
    )
    return inputs, inputs[:, :CLASSES].argmax(1)


def loss_of(model, step, shard=None):
    inputs, labels = batch(step, shard)
    return F.cross_entropy(model(inputs), labels)


def train(model, optimizer=None, steps=8, loss=loss_of, before=None, after=None):
    """`before` and `after` are called with the step's number, around the update."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss(model, step).backward()
        if before:
            before(step)
        optimizer.step()
        if after:
            after(step)
    return optimizer


def average(tensors, group=None):
    for tensor in tensors:
        dist.all_reduce(tensor.detach(), group=group)
        tensor.detach().div_(dist.get_world_size(group))


def average_gradients(model, but=()):
    return lambda step: average(
        p.grad for n, p in model.named_parameters() if not n.startswith(but)
    )


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, group):
        total = value.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, group):
        ctx.group = group
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _Sum.forward(ctx, gradient.contiguous(), ctx.group), None


class SplitBlock(nn.Module):
    """Hand-written tensor parallelism: a whole norm, a split pair of layers, a whole head."""

    def __init__(self, group=None, shard_seed=None, reduces_backward=True, inner_norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.LayerNorm(FEATURES)
        self.head = nn.Linear(FEATURES, CLASSES)
        torch.manual_seed(1 + dist.get_rank(group) if shard_seed is None else shard_seed)
        self.up = nn.Linear(FEATURES, WIDTH)
        nn.init.zeros_(self.up.bias)
        self.inner = nn.LayerNorm(WIDTH) if inner_norm else nn.Identity()
        self.down = nn.Linear(WIDTH, FEATURES, bias=False)
        self.group, self.reduces_backward = group, reduces_backward

    def forward(self, inputs):
        whole = self.norm(inputs)
        if self.reduces_backward:
            whole = _Share.apply(whole, self.group)
        part = self.down(self.inner(self.up(whole)).tanh())
        return self.head(inputs + _Sum.apply(part, self.group))


def same_batch(model, step):
    return loss_of(model, step, shard=0)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def main(jobs):
    distributed = "RANK" in os.environ
    if distributed:
        dist.init_process_group("gloo")
    jobs[sys.argv[1]]()
    if distributed:
        dist.barrier()
