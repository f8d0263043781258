"""1D tensor parallelism on plain tensors, with nothing that marks them as shards.

A linear layer is split by the rows of its matrix, which are its inputs, or by the columns, which
are its outputs. Each rank still sees the layer's full input and output.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from .collectives import Collectives, Exchange


class RowLinear(nn.Module):
    def __init__(self, dense: nn.Linear, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.ranks = Collectives(group)
        self.weight = nn.Parameter(self.ranks.scatter(dense.weight))
        self.bias = dense.bias

    def forward(self, x: Tensor) -> Tensor:
        term = F.linear(Exchange.apply(x, self.ranks.scatter, self.ranks.all_gather), self.weight)
        total = Exchange.apply(term, self.ranks.all_reduce, torch.clone)
        return total if self.bias is None else total + self.bias.to(total.dtype)


class ColumnLinear(nn.Module):
    def __init__(self, dense: nn.Linear, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.ranks = Collectives(group)
        self.weight = nn.Parameter(Collectives(group, axis=0).scatter(dense.weight))
        self.bias = None if dense.bias is None else nn.Parameter(self.ranks.scatter(dense.bias))

    def forward(self, x: Tensor) -> Tensor:
        x = Exchange.apply(x, torch.clone, self.ranks.all_reduce)
        shard = F.linear(x, self.weight, self.bias)
        return Exchange.apply(shard, self.ranks.all_gather, self.ranks.scatter)
