"""Exact digests and norms of tensors."""

from __future__ import annotations

import hashlib
import sys
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple


class Measures(NamedTuple):
    """A digest (typecode Q) and an L2 norm (typecode d) per tensor."""

    digests: array[int]
    norms: array[float]


def measure(tensors: Sequence[Any]) -> Any:
    """`Measures` of plain tensors, or a `Late` of them. None and empty tensors measure 0, 0.0."""
    torch = sys.modules["torch"]
    digests, norms = array("Q"), array("d")
    for t in tensors:
        if t is None or not t.numel():
            digests.append(0)
            norms.append(0.0)
            continue
        t = (t.coalesce().values() if t.is_sparse else t).detach().contiguous().reshape(-1)
        data = t.view(torch.uint8).numpy().tobytes()
        digests.append(int.from_bytes(hashlib.sha1(data).digest()[:8], "little"))
        norms.append(float(t.double().norm()))
    return Measures(digests, norms)
