"""Projects tensors before and after they change, on the device that holds them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

from ..checksums.definition import BLOCK
from ..checksums.dispatch import host_kernel
from ..device.plans import Located, locate
from ..device.readback import fetch, then
from ..gpu_kernels.selection import kernels_on
from .definition import DTYPES, NARROW, RESOLUTION

Home = tuple[Any, int]  # the device of a tensor's sums, and how many they are


def is_projected(tensor: Any) -> bool:
    return tensor is not None and (tensor.layout, tensor.dtype) in _kinds()


@cache
def _kinds() -> set[tuple[Any, Any]]:
    torch = sys.modules["torch"]
    return {(torch.strided, getattr(torch, dtype)) for dtype in DTYPES}


class _Layout(NamedTuple):
    forms: list[Any]
    places: dict[Home, list[int]]


def _layout(tensors: Sequence[Any]) -> _Layout:
    host, layout = sys.modules["torch"].device("cpu"), _Layout([], {})
    for place, tensor in enumerate(tensors):
        if not is_projected(tensor):
            continue
        layout.forms.append((place, tensor.shape, tensor.dtype, tensor.device))
        if tensor.is_cuda:
            home = tensor.device, BLOCK
        else:  # other accelerators may lack float64, so their values come to the host
            home = host, next((width for width in NARROW if tensor.numel() <= width), BLOCK)
        layout.places.setdefault(home, []).append(place)
    return layout


class Change:
    """Of those plain tensors that `is_projected`. It keeps up to 8 KiB for each, and no tensor."""

    def __init__(self, tensors: Sequence[Any], seed: int) -> None:
        """Another `seed` gives unrelated errors."""
        torch, located = sys.modules["torch"], locate(tensors)
        self._seed, self._layout = seed % 2**31, located.derived(_layout)
        self._totals = {
            (device, width): torch.zeros(len(places), width + 1, dtype=torch.float64, device=device)
            for (device, width), places in self._layout.places.items()
        }
        self._add(located, 1)

    def norms(self, tensors: Sequence[Any]) -> Any:
        """By place, the estimated norm of its change and its norm before; or a `Late` of those.

        Empty if these are not the same tensors in shape, dtype and device. Ask once.
        """
        located = locate(tensors)
        if located.derived(_layout) != self._layout:
            return {}
        self._add(located, -1)
        norm, places = sys.modules["torch"].linalg.vector_norm, self._layout.places
        parts = (
            fetch(partial(_norms, places[home]), norm(own[:, :-1], dim=1), own[:, -1])
            for home, own in self._totals.items()
        )
        return then(lambda *found: dict(chain(*found)), *parts)

    def _add(self, located: Located, sign: int) -> None:
        from . import portable

        for home, totals in self._totals.items():
            own, places = located, self._layout.places[home]
            if len(places) < len(located.tensors):
                own = locate([located.tensors[place] for place in places])
            for row in own.without([_with_kernel(home[0], own, self._seed, sign, totals)]):
                portable.project(own.tensors[row], self._seed, sign, totals[row])


def _with_kernel(device: Any, located: Located, *arguments: Any) -> Sequence[int]:
    """The rows that a kernel has taken."""
    if device.type == "cuda":
        return kernels_on(device).run("projections", located, *arguments)[0]
    kernel = host_kernel().get()
    return kernel.project(located, *arguments) if kernel else ()


def _norms(places: list[int], changes: Any, squares: Any) -> list[tuple[int, tuple[float, float]]]:
    norms = squares.abs().sqrt()
    changes = changes.masked_fill(changes < RESOLUTION * norms, 0.0)
    return list(zip(places, zip(changes.tolist(), norms.tolist())))
