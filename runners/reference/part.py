"""What a strategy gives the training loop of one rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .models import Transformer

Criterion = Callable[[Tensor, Tensor], Tensor]
# Computes gradients from inputs and labels. Returns the loss, on the ranks that have it.
ForwardBackward = Callable[[Tensor, Tensor, Criterion], Tensor | None]


def _plain_optimizer(parameters: Any, kind: Callable[..., Optimizer], **settings: Any) -> Optimizer:
    return kind(parameters, **settings)


@dataclass
class ModelPart:
    model: Transformer  # what is left of it on this rank
    forward_backward: ForwardBackward
    dp_rank: int = 0
    dp_size: int = 1
    tied: list[tuple[Tensor, dist.ProcessGroup]] = field(default_factory=list)  # across stages
    experts: list[Tensor] = field(default_factory=list)  # whose gradients are sums over ranks
    optimizer: Callable[..., Optimizer] = _plain_optimizer
    overflow_group: dist.ProcessGroup | None = None  # they skip a step together; None is all ranks


def plain_pass(module: nn.Module) -> ForwardBackward:
    def forward_backward(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor:
        loss = criterion(module(inputs), labels)
        loss.backward()
        return loss.detach()

    return forward_backward
