"""Projects tensors before and after they change, on the device that holds them."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from ..checksums.definition import BLOCK
from ..checksums.dispatch import host_kernel
from ..device.readback import fetch, then
from ..gpu_kernels.selection import kernels_on
from .definition import DTYPES, RESOLUTION


def is_projected(tensor: Any) -> bool:
    return tensor is not None and (tensor.layout, tensor.dtype) in _kinds()


@cache
def _kinds() -> set[tuple[Any, Any]]:
    torch = sys.modules["torch"]
    return {(torch.strided, getattr(torch, dtype)) for dtype in DTYPES}


class Change:
    """Of plain tensors that `is_projected`. It keeps 8 KiB for each, and none of them."""

    def __init__(self, tensors: Sequence[Any], seed: int) -> None:
        """Another `seed` gives unrelated errors."""
        torch = sys.modules["torch"]
        self._seed, self._forms = seed % 2**31, _forms(tensors)
        self._places: dict[Any, list[int]] = {}
        host = torch.device("cpu")
        for place, tensor in enumerate(tensors):
            # Other accelerators may lack float64, so their values come to the host.
            device = tensor.device if tensor.is_cuda else host
            self._places.setdefault(device, []).append(place)
        self._totals = {
            device: torch.zeros(len(places), BLOCK + 1, dtype=torch.float64, device=device)
            for device, places in self._places.items()
        }
        self._add(tensors, 1)

    def norms(self, tensors: Sequence[Any]) -> Any:
        """By place, the estimated norm of its change and its norm before; or a `Late` of those.

        Empty if these are not the same tensors in shape, dtype and device. Ask once.
        """
        if _forms(tensors) != self._forms:
            return {}
        self._add(tensors, -1)
        norm = sys.modules["torch"].linalg.vector_norm
        parts = (
            fetch(partial(_norms, self._places[device]), norm(own[:, :BLOCK], dim=1), own[:, BLOCK])
            for device, own in self._totals.items()
        )
        return then(lambda *found: {at: pair for part in found for at, pair in part}, *parts)

    def _add(self, tensors: Sequence[Any], sign: int) -> None:
        from . import portable

        for device, totals in self._totals.items():
            own = {row: tensors[place] for row, place in enumerate(self._places[device])}
            for row in own.keys() - _with_kernel(device, own, self._seed, sign, totals):
                portable.project(own[row], self._seed, sign, totals[row])


def _with_kernel(device: Any, tensors: Mapping[int, Any], *arguments: Any) -> set[int]:
    """The rows that a kernel has taken."""
    if device.type == "cuda":
        return set(kernels_on(device).run("projections", tensors, *arguments)[0])
    if (kernel := host_kernel().get()) is None:
        return set()
    return tensors.keys() - kernel.project(list(tensors.values()), *arguments)


def _forms(tensors: Sequence[Any]) -> list[Any]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _norms(places: list[int], changes: Any, squares: Any) -> list[tuple[int, tuple[float, float]]]:
    norms = (math.sqrt(abs(square)) for square in squares.tolist())
    return [
        (place, (0.0 if change < RESOLUTION * norm else change, norm))
        for place, change, norm in zip(places, changes.tolist(), norms)
    ]
