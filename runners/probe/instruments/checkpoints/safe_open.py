"""Reads a safetensors file that the job has opened, since the job itself reads it in slices."""

from __future__ import annotations

import math
import os
import sys
from collections import deque
from typing import Any, Callable

MAX_BYTES = 256 << 20  # every rank opens every file of a large model, and may read little of it
MAX_FILES = 256
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}


class OpenedFiles:
    """Reads less of each further file, and so less than twice `MAX_BYTES` in all."""

    def __init__(self, are_weights: Callable[[dict[str, tuple[int, ...]]], bool]) -> None:
        self._are_weights = are_weights  # given the shapes by key
        self._recent: deque[tuple[str, int, int]] = deque(maxlen=MAX_FILES)
        self._files_read = 0

    def read(self, path: str, step: int) -> tuple[dict[str, Any], bool]:
        """Its smallest floating-point tensors, on the host; and whether there are others."""
        # Loaders open a file once for each tensor, and so does the probe itself.
        version = path, step, os.stat(path).st_mtime_ns
        if self._files_read >= MAX_FILES or version in self._recent:
            return {}, True
        self._recent.append(version)
        with sys.modules["safetensors"].safe_open(path, framework="pt", device="cpu") as file:
            keys, shapes, sizes = list(file.keys()), {}, {}
            for key in keys:
                part = file.get_slice(key)
                if width := _FLOAT_BYTES.get(part.get_dtype()):
                    shapes[key] = tuple(part.get_shape())
                    sizes[key] = width * math.prod(shapes[key])
            if not self._are_weights(shapes):
                return {}, True
            self._files_read += 1
            budget, chosen = MAX_BYTES // self._files_read**2, set()
            for key in sorted(sizes, key=sizes.__getitem__):
                budget -= sizes[key]
                if budget < 0:
                    break
                chosen.add(key)
            tensors = {key: file.get_tensor(key) for key in keys if key in chosen}
        return tensors, len(chosen) < len(keys)
