"""Loads the C kernel, and does not trust it before it agrees with plain torch."""

from __future__ import annotations

import math
import os
import sys
import time
from typing import Any

from ..log import warn
from ..variables import KERNEL
from . import library
from .definition import BLOCK, Measures
from .native import KINDS, NativeKernel
from .portable import measure_alike


class HostKernel:
    """The C kernel, from the moment that it has been built and checked."""

    def __init__(self) -> None:
        self._kernel: Any = None
        self._next_look = 0.0
        self._give_up: float | None = None

    def get(self) -> Any:
        if self._kernel is None and (now := time.monotonic()) >= self._next_look:
            self._next_look = math.inf
            if os.environ.get(KERNEL) != "torch" and sys.byteorder == "little":
                self._look(now)
        return self._kernel

    def _look(self, now: float) -> None:
        try:
            loaded = library.load()
        except OSError:
            return
        if loaded is None:
            if self._give_up is None:
                self._give_up = now + library.RETRY_S if library.start_build() else now
            if now < self._give_up:
                self._next_look = now + 0.5
            return
        self._kernel = self._checked(loaded)

    def _checked(self, loaded: Any) -> Any:
        kernel = NativeKernel(loaded)
        groups = [samples(getattr(sys.modules["torch"], name)) for name in KINDS]
        if all(agree(kernel.measure(group)[0], measure_alike(group)) for group in groups):
            return kernel
        warn("the C checksum kernel disagrees with torch, so the slower torch path is used.")
        return None


def samples(dtype: Any) -> list[Any]:
    """Tensors of several blocks, with a ragged end, and with strides. No generator is drawn on."""
    torch = sys.modules["torch"]
    values = (torch.arange(3 * BLOCK, device="cpu") * 7919 % 251 - 125).float() / 3
    values = values.to(dtype)
    return [values, values[1 : BLOCK + 6], values.view(4, 3, 8, -1).permute(0, 3, 1, 2)]


def agree(found: Measures, expected: Measures, tolerance: float = 1e-9) -> bool:
    return found.digests == expected.digests and all(
        math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))
        for one, other in zip(found.norms, expected.norms)
    )
