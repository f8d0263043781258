"""1D tensor parallelism on plain tensors, with nothing that marks them as shards.

A linear layer is split by the rows of its matrix, which are its inputs, or by the columns, which
are its outputs. Each rank still sees the layer's full input and output.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .recipe import InvalidRecipe


class _Exchange(torch.autograd.Function):
    """One exchange on the way forward, and its counterpart on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Any:
        ctx.counterpart = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.counterpart(gradient), None, None


class _SplitLinear(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group

    def scatter(self, full: Tensor, axis: int = -1) -> Tensor:
        if full.shape[axis] % self.group.size():
            raise InvalidRecipe(f"the width cannot be split evenly over {self.group.size()} ranks.")
        shard = full.detach().chunk(self.group.size(), axis)[self.group.rank()]
        return shard.clone(memory_format=torch.contiguous_format)

    def all_reduce(self, term: Tensor) -> Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def all_gather(self, shard: Tensor) -> Tensor:
        shards = [shard.new_empty(shard.shape) for _ in range(self.group.size())]
        dist.all_gather(shards, shard.contiguous(), group=self.group)
        return torch.cat(shards, -1)


class RowLinear(_SplitLinear):
    def __init__(self, dense: nn.Linear, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.weight = nn.Parameter(self.scatter(dense.weight, 1))
        self.bias = dense.bias

    def forward(self, x: Tensor) -> Tensor:
        term = F.linear(_Exchange.apply(x, self.scatter, self.all_gather), self.weight)
        total = _Exchange.apply(term, self.all_reduce, torch.clone)
        return total if self.bias is None else total + self.bias.to(total.dtype)


class ColumnLinear(_SplitLinear):
    def __init__(self, dense: nn.Linear, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.weight = nn.Parameter(self.scatter(dense.weight, 0))
        self.bias = None if dense.bias is None else nn.Parameter(self.scatter(dense.bias))

    def forward(self, x: Tensor) -> Tensor:
        shard = F.linear(_Exchange.apply(x, torch.clone, self.all_reduce), self.weight, self.bias)
        return _Exchange.apply(shard, self.all_gather, self.scatter)
