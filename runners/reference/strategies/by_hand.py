"""1D tensor parallelism on plain tensors, which tell no one that they are shards.

Every linear layer of the blocks is split: by the rows of its matrix, which are its inputs, or by
the columns, which are its outputs. Each rank still sees every layer's whole input and output.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from ..models import Transformer
from ..recipe import Unworkable
from .ddp import replicate
from .share import Share, through


class _Pair(torch.autograd.Function):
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

    def own(self, whole: Tensor, axis: int = -1) -> Tensor:
        if whole.shape[axis] % self.group.size():
            raise Unworkable(f"the width cannot be split evenly over {self.group.size()} ranks.")
        piece = whole.detach().chunk(self.group.size(), axis)[self.group.rank()]
        return piece.clone(memory_format=torch.contiguous_format)

    def summed(self, term: Tensor) -> Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def gathered(self, piece: Tensor) -> Tensor:
        pieces = [piece.new_empty(piece.shape) for _ in range(self.group.size())]
        dist.all_gather(pieces, piece.contiguous(), group=self.group)
        return torch.cat(pieces, -1)


class RowLinear(_SplitLinear):
    def __init__(self, dense: nn.Linear, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.weight = nn.Parameter(self.own(dense.weight, 1))
        self.bias = dense.bias

    def forward(self, x: Tensor) -> Tensor:
        term = F.linear(_Pair.apply(x, self.own, self.gathered), self.weight)
        total = _Pair.apply(term, self.summed, torch.clone)
        return total if self.bias is None else total + self.bias.to(total.dtype)


class ColumnLinear(_SplitLinear):
    def __init__(self, dense: nn.Linear, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.weight = nn.Parameter(self.own(dense.weight, 0))
        self.bias = None if dense.bias is None else nn.Parameter(self.own(dense.bias))

    def forward(self, x: Tensor) -> Tensor:
        piece = F.linear(_Pair.apply(x, torch.clone, self.summed), self.weight, self.bias)
        return _Pair.apply(piece, self.gathered, self.own)


def _split(
    layer: type[RowLinear | ColumnLinear], ddp: bool, model: Transformer, device: torch.device
) -> Share:
    ranks = dist.get_world_size()
    replicas = 2 if ddp and ranks % 2 == 0 else 1
    mesh = init_device_mesh(device.type, (replicas, ranks // replicas), mesh_dim_names=("dp", "tp"))
    for block in model.blocks.values():
        for name, dense in list(block.named_children()):
            if isinstance(dense, nn.Linear):
                setattr(block, name, layer(dense, mesh.get_group("tp")))
    return replicate(model, device, mesh.get_group("dp")) if ddp else Share(model, through(model))


rows, replicated_rows = (partial(_split, RowLinear, ddp) for ddp in (False, True))
columns, replicated_columns = (partial(_split, ColumnLinear, ddp) for ddp in (False, True))
