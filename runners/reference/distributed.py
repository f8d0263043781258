"""The process group, and the full model's weights and gradient norm from the ranks' shards."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")


@contextmanager
def process_group(rendezvous: str | None = None) -> Iterator[torch.device]:
    """Join the launcher's ranks, if there are any: on CUDA where each can have a GPU of its own."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rendezvous, rank=int(os.environ["RANK"]), world_size=ranks)
    yield device
    # Not after a failure, when the other ranks would never come.
    dist.barrier()
    dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather_object(value: Value) -> list[Value]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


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


class FullModel:
    """The names and shapes of a model before it is split, which suffice for any strategy."""

    def __init__(self, model: nn.Module) -> None:
        first_names = {parameter: name for name, parameter in model.named_parameters()}
        named = dict(model.named_parameters(remove_duplicate=False))
        self._first_name = {name: first_names[parameter] for name, parameter in named.items()}
        self._shape = {name: parameter.shape for name, parameter in named.items()}
        self._replicas: dict[str, float] = {}

    def clip(self, part: nn.Module, max_norm: float) -> None:
        """Scale the gradient down to a norm that counts each value once, however many hold it."""
        for parameter in part.parameters():
            # Under sequence parallelism, a norm's gradient is still each rank's term of a sum.
            if parameter.grad is not None and hasattr(parameter, "placements"):
                gradient: Any = parameter.grad
                parameter.grad = gradient.redistribute(placements=parameter.placements)
        own = gradients(part)
        self._replicas = self._replicas or self._count_replicas(own)
        squares = torch.stack(
            [own[name].square().sum() / self._replicas[name] for name in own]
        ).sum()
        if world_size() > 1:
            dist.all_reduce(squares)
        factor = (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        for gradient in own.values():
            gradient.mul_(factor)

    def _count_replicas(self, own: dict[str, Tensor]) -> dict[str, float]:
        held: Counter[str] = Counter()
        for sizes in all_gather_object({self._first_name[n]: own[n].numel() for n in own}):
            held.update(sizes)
        return {name: held[self._first_name[name]] / self._shape[name].numel() for name in own}

    def weights(self, part: nn.Module) -> dict[str, Tensor]:
        named = part.named_parameters(remove_duplicate=False)
        ranks = all_gather_object({name: _gathered(value).cpu() for name, value in named})
        return {
            name: _join([held[name] for held in ranks if name in held], shape)
            for name, shape in self._shape.items()
        }


def _gathered(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def _join(shards: list[Tensor], shape: torch.Size) -> Tensor:
    """Neighbouring ranks hold a tensor's shards in order. Any after those hold replicas."""
    for axis, length in enumerate(shape):
        if shards[0].shape[axis] != length:
            return torch.cat(shards, axis).narrow(axis, 0, length).clone()
    return shards[0]
