"""Describes a checkpoint: its weights by digest, and its optimizer, scheduler and scaler state."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

from ..checksums import Measures, measure
from ..cuda import is_inherited
from ..readback import then
from ..tensors import local

MOST_TENSORS = 8192
_DEEPEST = 4


class Contents:
    def __init__(self, value: Any) -> None:
        self._torch = sys.modules["torch"]
        self._tensors: list[tuple[str, Any]] = []
        self._state: dict[str, list[Any]] = {"optimizers": [], "schedulers": [], "scales": []}
        self._walk("", value, _DEEPEST)

    @property
    def has_weights(self) -> bool:
        """Whether its keys look like a model's, as those of a file of data do not."""
        return any("weight" in key or "bias" in key for key, _ in self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def describe(self) -> dict[str, Any]:
        """The fields of an event, of which `tensors` may be `Late`."""
        rows = [
            [key, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")]
            for key, tensor in self._tensors
        ]
        tensors = then(_with_digests, rows, measure([tensor for _, tensor in self._tensors]))
        return {"tensors": tensors, **{key: found for key, found in self._state.items() if found}}

    def _walk(self, key: str, value: Any, depth: int) -> None:
        if isinstance(value, self._torch.Tensor):
            own = local(value)
            is_readable = own is not None and own.is_floating_point() and not is_inherited(own)
            if is_readable and len(self._tensors) < MOST_TENSORS:
                self._tensors.append((key, own))
        elif isinstance(value, self._torch.nn.Module):
            # Not `state_dict()`, which runs hooks and, under FSDP, collectives.
            self._walk(key, dict(value.named_parameters()), 1)
        elif depth and isinstance(value, (list, tuple)):
            self._walk(key, dict(enumerate(value[:8])), depth)
        elif depth and isinstance(value, Mapping) and not self._is_state(value):
            for name, item in islice(value.items(), MOST_TENSORS):
                self._walk(f"{key}.{name}" if key else str(name), item, depth - 1)

    def _is_state(self, value: Mapping[Any, Any]) -> bool:
        if isinstance(value.get("param_groups"), list) and isinstance(value.get("state"), Mapping):
            first: Any = next(iter(value["param_groups"]), {})
            rates = {key: first[key] for key in ("lr", "initial_lr") if _is_number(first.get(key))}
            self._state["optimizers"].append({"states": len(value["state"]), **rates})
        elif "base_lrs" in value and _is_number(value.get("last_epoch")):
            self._state["schedulers"].append(value["last_epoch"])
        elif "growth_factor" in value and _is_number(value.get("scale")):
            self._state["scales"].append(value["scale"])
        else:
            return False
        return True


def _with_digests(rows: list[list[Any]], measures: Measures) -> list[list[Any]]:
    return [[*row, f"{digest:016x}"] for row, digest in zip(rows, measures.digests)]


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))
