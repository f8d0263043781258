"""The flat ranges of parameters that a rank updates, as ZeRO and FSDP1 keep them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..device.tensors import local


class Piece(NamedTuple):
    """Consecutive values of a parameter, and where an optimizer keeps them. Keep none."""

    parameter: Any  # the model's
    start: int  # of the values in the flattened parameter
    size: int
    # What the optimizer updates: master weights, or a flat buffer. Its gradient and its state in
    # the optimizer are laid out as it is.
    held: Any
    at: int = 0  # where the values are in `held`
    storage: Any = None  # has the values of `held` between steps, if `held` itself does not
    name: str | None = None  # within a flat parameter that stands for several

    def buffer(self) -> Any:
        """The tensor that has its weights, between steps too."""
        return self.held if self.storage is None else self.storage

    def within(self, tensor: Any) -> Any:
        """Its part of a tensor that is laid out as `held` is; None if that has no such part."""
        if (tensor := local(tensor)) is None or tensor.numel() < self.at + self.size:
            return None
        if tensor.numel() == self.size:
            return tensor
        return tensor.view(-1)[self.at : self.at + self.size]


def pieces_in(held: Any, first: int, spans: Iterable[tuple[Any, int, int]]) -> Iterator[Piece]:
    """Of the partition of a flat buffer that begins at its value `first`.

    `spans` has each parameter with its offset in that buffer, and its size.
    """
    last = first + held.numel()
    for parameter, offset, size in spans:
        start, stop = max(offset, first), min(offset + size, last)
        if start < stop:
            yield Piece(parameter, start - offset, stop - start, held, start - first)
