"""Collectives that return their result, and a way to send gradients back through them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .recipe import InvalidRecipe


class Exchange(torch.autograd.Function):
    """One exchange on the way forward, and its counterpart on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Any:
        ctx.counterpart = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.counterpart(gradient), None, None


class Collectives:
    """Those of one process group, over which a tensor's `axis` is split."""

    def __init__(self, group: dist.ProcessGroup, axis: int = -1) -> None:
        self.group, self.axis = group, axis

    def scatter(self, full: Tensor) -> Tensor:
        length, ranks = full.shape[self.axis], self.group.size()
        if length % ranks:
            raise InvalidRecipe(f"a length of {length} cannot be split evenly over {ranks} ranks.")
        shard = full.detach().chunk(ranks, self.axis)[self.group.rank()]
        return shard.clone(memory_format=torch.contiguous_format)

    def all_reduce(self, term: Tensor) -> Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def all_gather(self, shard: Tensor) -> Tensor:
        shards = [shard.new_empty(shard.shape) for _ in range(self.group.size())]
        dist.all_gather(shards, shard.contiguous(), group=self.group)
        return torch.cat(shards, self.axis)

    def reduce_scatter(self, term: Tensor) -> Tensor:
        return self.scatter(self.all_reduce(term))
