"""The whole model's weights and gradient, from the pieces that the ranks hold."""

from collections import Counter
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import world


def local(tensor: Tensor) -> Tensor:
    """This rank's own values, of a DTensor or a plain tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gradients(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_parameters()
    return {name: local(parameter.grad) for name, parameter in named if parameter.grad is not None}


class LocalScaler(torch.amp.GradScaler):
    """Unscales each rank's own values: torch's fails on a mix of DTensors and plain tensors."""

    def _unscale_grads_(self, optimizer: Any, *arguments: Any) -> Any:
        held = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                held.append(local(parameter).detach())
                held[-1].grad = None if parameter.grad is None else local(parameter.grad)
        stand_in: Any = SimpleNamespace(param_groups=[{"params": held}])
        return super()._unscale_grads_(stand_in, *arguments)


class Whole:
    """Remembers a model from before its split. Works for any strategy, by names and shapes."""

    def __init__(self, model: nn.Module) -> None:
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        named = dict(model.named_parameters(remove_duplicate=False))
        self._first_name = {name: first_names[parameter] for name, parameter in named.items()}
        self._shape = {name: parameter.shape for name, parameter in named.items()}
        self._copies: dict[str, float] = {}

    def clip(self, piece: nn.Module, most: float) -> None:
        """Scale the gradient down to a norm that counts each value once, however many hold it."""
        own = gradients(piece)
        self._copies = self._copies or self._count_copies(own)
        squares = torch.stack([own[name].square().sum() / self._copies[name] for name in own]).sum()
        if world.size() > 1:
            dist.all_reduce(squares)
        factor = (most / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        for gradient in own.values():
            gradient.mul_(factor)

    def _count_copies(self, own: dict[str, Tensor]) -> dict[str, float]:
        held: Counter[str] = Counter()
        for sizes in world.from_every_rank({self._first_name[n]: own[n].numel() for n in own}):
            held.update(sizes)
        return {name: held[self._first_name[name]] / self._shape[name].numel() for name in own}

    def weights(self, piece: nn.Module) -> dict[str, Tensor]:
        named = piece.named_parameters(remove_duplicate=False)
        ranks = world.from_every_rank({name: local(value).cpu() for name, value in named})
        return {
            name: _join([held[name] for held in ranks if name in held], shape)
            for name, shape in self._shape.items()
        }


def _join(pieces: list[Tensor], shape: torch.Size) -> Tensor:
    """Neighbouring ranks hold a tensor's shards in order. Any after those hold copies."""
    for axis, length in enumerate(shape):
        if pieces[0].shape[axis] != length:
            return torch.cat(pieces, axis).narrow(axis, 0, length).clone()
    return pieces[0]
