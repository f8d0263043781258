"""Measures all the CUDA tensors of one dtype in a single Triton launch.

Only `kernels` imports this, and only when asked to: it needs torch and Triton loaded.
"""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..readback import fetch
from .definition import BLOCK, column_keys
from .portable import to_measures, upload

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ROWS, ROUNDS = 4, 16  # a program reads ROWS blocks at a time, ROUNDS times
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def accepts(tensor: Any) -> bool:
    return (
        tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and not tensor.is_neg()
        and (tensor.is_contiguous() or _is_channels_last(tensor))
    )


def measure_alike(tensors: Sequence[Any]) -> Any:
    """`Measures`, or a `Late` of them, of accepted tensors that share a dtype and a device."""
    device, table, programs = tensors[0].device, array("q"), 0
    for tensor in tensors:
        count = tensor.numel()
        channels = 1 if tensor.is_contiguous() else tensor.shape[1]
        pixels = 1 if channels == 1 else count // (tensor.shape[0] * channels)
        table.extend((programs, tensor.data_ptr(), count, channels, pixels))
        programs += -(-count // (BLOCK * ROWS * ROUNDS))
    digests = torch.zeros(len(tensors), dtype=torch.int64, device=device)
    squares = torch.zeros(len(tensors), 1, dtype=torch.float64, device=device)
    # On the CPU only under Triton's interpreter.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        _sum_span[(programs,)](
            upload(table, device),
            len(tensors),
            column_keys(device),
            digests,
            squares,
            KIND=DTYPES.index(tensors[0].dtype),
            BLOCK=BLOCK,
            ROWS=ROWS,
            ROUNDS=ROUNDS,
            num_warps=8,
        )
    return fetch(to_measures, digests, squares)


def _is_channels_last(tensor: Any) -> bool:
    layout = _CHANNELS_LAST.get(tensor.dim())
    return layout is not None and bool(tensor.is_contiguous(memory_format=layout))


@triton.jit
def _block_keys(blocks):  # type: ignore[no-untyped-def]
    """`definition.block_keys`, in signed arithmetic."""
    keys = (blocks + 1) * -0x61C8864680B583EB
    keys = (keys ^ ((keys >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    keys = (keys ^ ((keys >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (keys ^ ((keys >> 31) & 0x1FFFFFFFF)) | 1


@triton.jit(do_not_specialize=["tensors"])
def _sum_span(  # type: ignore[no-untyped-def]
    table,
    tensors,
    keys,
    digests,
    squares,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    ROUNDS: tl.constexpr,
):
    """A row of `table`: a tensor's first program, address, elements, channels and pixels."""
    program = tl.program_id(0)
    owner, beyond = program * 0, tensors
    while beyond - owner > 1:
        middle = (owner + beyond) // 2
        reached = tl.load(table + 5 * middle) <= program
        owner, beyond = tl.where(reached, middle, owner), tl.where(reached, beyond, middle)
    row = table + 5 * owner
    first = (program - tl.load(row)) * (ROWS * ROUNDS)
    count, channels, pixels = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    if KIND == 0:
        data = tl.load(row + 1).to(tl.pointer_type(tl.int32))
    else:
        data = tl.load(row + 1).to(tl.pointer_type(tl.int16))

    columns = tl.arange(0, BLOCK)
    digest = tl.zeros((ROWS, BLOCK), tl.int64)
    total = tl.zeros((ROWS, BLOCK), tl.float64)
    for turn in range(ROUNDS):
        blocks = first + turn * ROWS + tl.arange(0, ROWS)
        logical = blocks[:, None] * BLOCK + columns[None, :]
        at = logical
        if channels > 1:
            within = logical % (channels * pixels)
            at = logical - within + within % pixels * channels + within // pixels
        words = tl.load(data + at, mask=logical < count, other=0)
        digest += words.to(tl.int64) * _block_keys(blocks)[:, None]
        if KIND == 0:
            values = words.to(tl.float32, bitcast=True)
        elif KIND == 1:
            values = (words.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        else:
            values = words.to(tl.float16, bitcast=True).to(tl.float32)
        wide = values.to(tl.float64)
        total += wide * wide
    tl.atomic_add(digests + owner, tl.sum(tl.sum(digest, 0) * tl.load(keys + columns), 0))
    tl.atomic_add(squares + owner, tl.sum(tl.sum(total, 0), 0))
