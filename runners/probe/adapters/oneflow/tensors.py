"""Reads this rank's own part of OneFlow's tensors. A global tensor's `numpy` is a collective."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ...checksums.definition import Measures, zeros

BATCH = 1 << 20  # values


def is_here(tensor: Any) -> bool:
    return bool(tensor.is_local or sys.modules["oneflow"].env.get_rank() in tensor.placement.ranks)


def own(tensor: Any) -> Any:
    """A local, detached tensor; `tensor` must be here."""
    return tensor.detach() if tensor.is_local else tensor.detach().to_local()


def scalar(tensor: Any) -> Any:
    """A copy of a lone number, to be read later; None for anything else, or on other ranks.

    Of a partial sum a rank has only its term. That is multiplied by the number of terms, so that
    the mean over the ranks is the whole, as it is of DDP's losses.
    """
    if tensor.numel() != 1 or not tensor.is_floating_point() or not is_here(tensor):
        return None
    flow, terms = sys.modules["oneflow"], 1
    if tensor.is_global:
        for size, how in zip(tensor.placement.ranks.shape, tensor.sbp):
            terms *= size if how == flow.sbp.partial_sum else 1
    value = own(tensor)
    return value.to(flow.float64).reshape(1) * terms if value.numel() else None


def numbers(scalars: Sequence[Any]) -> list[float]:
    return [value for _, values in _batches(scalars) for value in values.tolist()]


def measure(tensors: Sequence[Any], firsts: list[float] | None = None) -> Measures:
    """None measures 0, 0.0. `firsts`, if given, is filled with each tensor's first value."""
    # Imported late: every Python process of a job loads the probe, and few of them train.
    from ...checksums.arrays import measure_arrays
    from ...checksums.c_kernel import KINDS

    found = zeros(len(tensors))
    kinds: dict[tuple[str, str], dict[int, Any]] = {}
    for position, tensor in enumerate(tensors):
        if tensor is not None and (values := own(tensor)).numel():
            kinds.setdefault((dtype_of(values), str(values.device)), {})[position] = values
    for (kind, _), alike in kinds.items():
        positions = iter(alike)
        for sizes, flat in _batches(list(alike.values())) if kind in KINDS else ():
            # NumPy has no bfloat16, so OneFlow widens it, which only appends zeros.
            bits = (flat.view("i4") >> 16).astype("i2") if kind == "bfloat16" else flat
            starts = [0, *sys.modules["numpy"].cumsum(sizes).tolist()]
            part = measure_arrays([(bits[a:b], kind) for a, b in zip(starts, starts[1:])])
            for start, digest, norm, position in zip(starts, *part, positions):
                found.digests[position], found.norms[position] = digest, norm
                if firsts is not None:
                    firsts[position] = float(flat[start])
    return found


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("oneflow.")


def _batches(tensors: Sequence[Any]) -> Iterator[tuple[list[int], Any]]:
    """Sizes, and an array of the values. Each read waits for OneFlow's threads: join small ones."""
    batch: list[Any] = []
    size = 0
    for tensor in tensors:
        if batch and (size + tensor.numel() > BATCH or tensor.device != batch[0].device):
            yield _read(batch)
            batch, size = [], 0
        batch.append(tensor.flatten())
        size += tensor.numel()
    if batch:
        yield _read(batch)


def _read(batch: list[Any]) -> tuple[list[int], Any]:
    joined = batch[0] if len(batch) == 1 else sys.modules["oneflow"].cat(batch)
    sizes = [tensor.numel() for tensor in batch]
    return sizes, sys.modules["numpy"].ascontiguousarray(joined.numpy())
