"""Reads a safetensors file that the job has opened, since the job itself reads it in slices."""

from __future__ import annotations

import math
import sys
from typing import Any

MAX_BYTES = 256 << 20  # every rank opens every file of a large model, and may read little of it
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}


def smallest_tensors(path: str, budget: int) -> tuple[dict[str, Any], bool]:
    """Its floating-point tensors up to so many bytes, on the host; and whether there are others."""
    with sys.modules["safetensors"].safe_open(path, framework="pt", device="cpu") as file:
        keys, sizes = list(file.keys()), {}
        for key in keys:
            part = file.get_slice(key)
            if width := _FLOAT_BYTES.get(part.get_dtype()):
                sizes[key] = width * math.prod(part.get_shape())
        chosen = set()
        for key in sorted(sizes, key=sizes.__getitem__):
            budget -= sizes[key]
            if budget < 0:
                break
            chosen.add(key)
        return {key: file.get_tensor(key) for key in keys if key in chosen}, len(chosen) < len(keys)
