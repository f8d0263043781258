"""What a strategy gives the training loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..models import Transformer

Criterion = Callable[[Tensor, Tensor], Tensor]
# Fills in the gradients from inputs and labels. Returns the loss, on the ranks that have it.
Learn = Callable[[Tensor, Tensor, Criterion], Tensor | None]


@dataclass
class Share:
    """One rank's share of the work."""

    model: Transformer  # what is left of it on this rank
    learn: Learn
    part: int = 0  # the part of each batch that it reads
    parts: int = 1
    ties: list[tuple[Tensor, ProcessGroup]] = field(default_factory=list)  # across stages
    skip_together: ProcessGroup | None = None  # after an overflow; None is all ranks


def through(module: nn.Module) -> Learn:
    """One forward pass and one backward pass."""

    def learn(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor:
        loss = criterion(module(inputs), labels)
        loss.backward()
        return loss.detach()

    return learn
