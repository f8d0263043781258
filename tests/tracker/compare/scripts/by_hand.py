"""Tensor parallelism as people write it by hand: plain tensors, and collectives in autograd."""

import torch
import torch.distributed as dist
from torch import nn


class Enter(torch.autograd.Function):
    """Into a sharded layer: each rank finds a part of the input's gradient."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return summed(gradient, ctx.group), None


class Leave(torch.autograd.Function):
    """Out of it: each rank has a part of the output."""

    @staticmethod
    def forward(ctx, x, group):
        return summed(x, group)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def summed(x, group):
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def gathered(x, start, width, group):
    """Features from `start` on, joined with the other ranks' into `width` of them."""
    return Leave.apply(nn.functional.pad(x, (start, width - start - x.shape[-1])), group)


def own(values):
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format))


def own_group(rank_lists):
    groups = [(ranks, dist.new_group(ranks)) for ranks in rank_lists]
    return next(group for ranks, group in groups if dist.get_rank() in ranks)
