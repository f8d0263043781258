"""Sums the step's data in a way that ignores order, so that data-parallel shares add up."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from ..instrument import Instrument, Step
from ..readback import fetch, then
from ..tensors import local, tensors_in
from .definition import SAMPLE_MODULUS
from .graph import nodes
from .parameters import Sketches

MOST_BATCHES = 256  # in a step; a script that reads more is not reading them to train on
CHUNK = 1 << 17
NEAR_THE_LOSS = 24  # nodes
_MIXER = 0x1E3779B97F4A7C15


class Samples(Instrument):
    """Batches from a DataLoader; for a script that has none, the labels of its cross-entropy."""

    name = "samples"

    def attach(self) -> None:
        self.on_fork()
        self.probe.when_imported(self, "torch.utils.data.dataloader", self._watch)

    def on_fork(self) -> None:
        self._batches: list[Any] = []
        self._labels: list[Any] = []

    def _watch(self, module: Any) -> None:
        self.probe.wrap(self, module._BaseDataLoaderIter, "__next__", after=self._drawn)

    def _wants(self, sums: list[Any]) -> bool:
        due = self.probe.instrument(Sketches).is_due(self.probe.completed + 1)
        return due and len(sums) <= MOST_BATCHES

    def _drawn(self, batch: Any, _iterator: Any) -> None:
        if self._wants(self._batches) and sys.modules["torch"].is_grad_enabled():
            tensors = [tensor for tensor in map(local, tensors_in(batch)) if _is_plain(tensor)]
            if tensors:
                self._batches.append(then(_total, *map(_mixed_sum, tensors)))

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        if not self._wants(self._labels):
            return
        for node in nodes(roots, NEAR_THE_LOSS):
            # Under a hook, such as checkpointing's, reading a saved tensor would run the hook.
            saved: Any = getattr(node, "_raw_saved_target", None)
            if type(node).__name__.startswith("NllLoss") and _is_unhooked(saved):
                labels = local(saved.data)
                if _is_plain(labels):
                    self._labels.append(_mixed_sum(labels))

    def on_gradients(self, step: Step) -> None:
        if 0 < len(self._batches) <= MOST_BATCHES:
            step.fields["samples"] = then(lambda *sums: list(sums), *self._batches)
        if 0 < len(self._labels) <= MOST_BATCHES:
            step.fields["labels"] = then(_total, *self._labels)
        self.on_fork()


def _is_unhooked(saved: Any) -> bool:
    return getattr(saved, "unpack_hook", "unknown in this torch") is None


def _is_plain(tensor: Any) -> bool:
    if tensor is None or tensor.layout is not sys.modules["torch"].strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())


def _total(*sums: Any) -> int:
    return sum(map(int, sums)) % SAMPLE_MODULUS


def _mixed_sum(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in _chunks(tensor):
        mixed = chunk.view(words).to(torch.int64) * _MIXER
        total += mixed.bitwise_xor_(mixed >> 29).sum()
    return fetch(_total, total)


def _chunks(tensor: Any) -> Iterator[Any]:
    """Flattening may copy, so it is done to a few samples at a time."""
    size = tensor.numel()
    for slab in tensor.split(max(1, CHUNK * len(tensor) // size)) if size > CHUNK else [tensor]:
        yield from slab.reshape(-1).split(CHUNK)
