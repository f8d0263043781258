"""Projects with torch operations alone: the reference, and the path wherever no kernel serves."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Callable

from ..checksums.definition import BLOCK, block_keys, column_keys
from ..checksums.portable import BATCH, cut
from ..device.plans import locate


def project(tensor: Any, seed: int, sign: int, totals: Any) -> None:
    """Add `sign` times its sums to `totals`, and if that is 1, its squares to the last of them."""
    torch, device, start = sys.modules["torch"], totals.device, 0
    if len(totals) <= BLOCK:
        values = tensor.detach().reshape(-1).to(device).double()
        totals[: len(values)].add_(values, alpha=sign)
        if sign > 0:
            totals[-1].add_(values.dot(values))
        return
    columns = torch.arange(BLOCK, device=device)
    # A value takes some 50 bytes here.
    for piece in cut(tensor.detach(), BATCH[device.type] // 2):
        end = start + piece.numel()
        values = piece.reshape(-1).to(device).double()
        values = torch.nn.functional.pad(values, (start % BLOCK, -end % BLOCK)).view(-1, BLOCK)
        first = (seed << 32) + start // BLOCK
        keys = block_keys(torch.arange(first, first + len(values), device=device))[:, None]
        signed = torch.where((keys * column_keys(device) << 32) < 0, -values, values)
        sums = signed.gather(1, (columns - (keys >> 32)) & (BLOCK - 1)).sum(0)
        totals[:BLOCK].add_(sums, alpha=sign)
        if sign > 0:
            totals[BLOCK].add_(values.square().sum())
        start = end


def agrees(kernel: Callable[..., Any], tensors: Sequence[Any], on_host: Sequence[Any]) -> bool:
    """Whether a kernel gives the same, adding each under one seed and taking it under another."""
    torch = sys.modules["torch"]
    expected = torch.zeros(len(tensors), BLOCK + 1, dtype=torch.float64, device="cpu")
    found = expected.to(tensors[0].device, copy=True)
    for seed, sign in (1, 1), (70_000, -1):
        kernel(locate(tensors), seed, sign, found)
        for tensor, totals in zip(on_host, expected):
            project(tensor, seed, sign, totals)
    return bool(torch.allclose(found.cpu(), expected, rtol=1e-9, atol=1e-9))
