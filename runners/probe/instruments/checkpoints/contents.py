"""Describes a checkpoint: its weights by digest, and its optimizer, scheduler and scaler state."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import islice
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import measure
from ...device.cuda import is_inherited
from ...device.readback import then
from ...device.tensors import local
from ...events import CheckpointEvent, SavedTensor
from .optimizer_state import is_state_dict, number

MAX_TENSORS = 8192
MAX_ITEMS = 8  # of a list
MAX_DEPTH = 4
_PLAIN = (bool, int, float, str, bytes, type(None), os.PathLike, Enum)


class Contents:
    def __init__(self, value: Any) -> None:
        self._torch = sys.modules["torch"]
        self._tensors: list[tuple[str, Any]] = []
        self.optimizers: list[Mapping[str, Any]] = []  # their state dicts
        self._schedulers: list[float] = []
        self._scales: list[float] = []
        self._has_model = False  # a module, or the state dict of one
        self._is_unread = False  # something that may hold weights has been left out
        self._walk("", value, MAX_DEPTH)

    @property
    def has_weights(self) -> bool:
        """Whether it is a model's, or its keys look so, as those of a file of data do not."""
        return self._has_model or name_weights(key for key, _ in self._tensors)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: tuple(tensor.shape) for key, tensor in self._tensors}

    def __len__(self) -> int:
        return len(self._tensors)

    def tensors(self) -> Any:
        """A list of `SavedTensor`, which may be `Late`."""
        return describe_tensors(self._tensors)

    def describe(self, event: CheckpointEvent) -> None:
        """All but its optimizers."""
        event.tensors, event.unread = self.tensors(), self._is_unread
        event.schedulers, event.scales = self._schedulers or (), self._scales or ()

    def _walk(self, key: str, value: Any, depth: int) -> None:
        """Below depth 0 it only looks for what it is leaving out."""
        if isinstance(value, self._torch.Tensor):
            self._add(key, value, depth)
        elif isinstance(value, self._torch.nn.Module):
            self._has_model = True
            # Not `state_dict()`, which runs hooks and, under FSDP, collectives.
            self._walk(key, dict(value.named_parameters()), 1 if depth >= 0 else depth)
        elif not isinstance(value, (list, tuple, Mapping)):
            self._is_unread = self._is_unread or not _is_plain(value)
        elif depth <= -MAX_DEPTH:
            self._is_unread = True
        elif depth <= 0 and self._is_unread:
            return
        elif not isinstance(value, Mapping):
            self._walk(key, dict(enumerate(value[:MAX_ITEMS])), depth)
            rest = value[MAX_ITEMS:MAX_TENSORS]
            self._is_unread = self._is_unread or not all(map(_is_plain, rest))
        elif depth <= 0 or not self._is_state(value):
            self._has_model |= "_metadata" in getattr(value, "__dict__", ())
            self._is_unread |= len(value) > MAX_TENSORS
            for name, item in islice(value.items(), MAX_TENSORS):
                self._walk(f"{key}.{name}" if key else str(name), item, depth - 1)

    def _add(self, key: str, tensor: Any, depth: int) -> None:
        own = local(tensor) if depth >= 0 and len(self._tensors) < MAX_TENSORS else None
        if own is None or is_inherited(own):
            self._is_unread = True
        elif own.is_floating_point():
            self._tensors.append((key, own))
        elif own.dim() > 1 or own.is_quantized or own.is_complex():  # others are counters or seeds
            self._is_unread = True

    def _is_state(self, value: Mapping[Any, Any]) -> bool:
        if is_state_dict(value):
            self.optimizers.append(value)
        elif "base_lrs" in value and number(value.get("last_epoch")) is not None:
            self._schedulers.append(value["last_epoch"])
        elif "growth_factor" in value and number(value.get("scale")) is not None:
            self._scales.append(value["scale"])
        else:
            return False
        return True


def name_weights(keys: Iterable[str]) -> bool:
    return any("weight" in key or "bias" in key for key in keys)


def describe_tensors(tensors: list[tuple[str, Any]]) -> Any:
    """A `SavedTensor` for each key and plain tensor. The list may be `Late`."""
    rows = [(key, list(one.shape), str(one.dtype).split(".")[-1]) for key, one in tensors]
    return then(_with_digests, rows, measure([tensor for _, tensor in tensors]))


def _with_digests(rows: list[tuple[str, list[int], str]], measures: Measures) -> list[SavedTensor]:
    return [SavedTensor(*row, f"{digest:016x}") for row, digest in zip(rows, measures.digests)]


def _is_plain(value: Any) -> bool:
    """Whether it can hold no weights."""
    is_torch = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")
    is_vector = type(value).__module__ == "numpy" and getattr(value, "ndim", 2) < 2
    is_options = type(value).__name__ == "Namespace"
    return isinstance(value, _PLAIN) or is_torch or is_vector or is_options
