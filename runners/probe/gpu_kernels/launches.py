"""Describes tensors to the kernels, and launches them. On the CPU, under Triton's interpreter."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from array import array
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch

from ..checksums.definition import Measures, column_keys, value_dtype
from ..device.cuda import immortal, stream_of, upload
from ..device.plans import Form, Located, Reader
from ..device.readback import fetch
from ..sketches.definition import FREQUENCIES, MODULUS, matrix_shape, rates_of_components
from . import kernels

_WIDE = ("float32", "bfloat16", "float16", "int16", "int32", "int64")  # as `kernels` numbers them
_BYTES = ("int8", "uint8", "bool", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")
_BYTES += ("float8_e5m2fnuz", "float8_e8m0fnu")  # type: ignore[assignment]
DTYPES = [getattr(torch, name) for name in (*_WIDE, *_BYTES) if hasattr(torch, name)]
FLOATS = DTYPES[:3]
_KINDS = {dtype: kind for kind, dtype in enumerate(DTYPES)}
_SPAN, _HEIGHT, _WIDTH = kernels.SPAN.value, kernels.HEIGHT.value, kernels.WIDTH.value
_VALUES, _LANES = kernels.VALUES.value, kernels.LANES.value
_CONTIGUOUS = (0, 0, 0, 0, 0)


Row = tuple[int, int, tuple[int, ...], int]  # elements, kind, axes, columns


class Table(NamedTuple):
    on_device: Any
    programs: int


def checksums(device: Any, located: Located) -> tuple[Sequence[int], Any]:
    """The positions of the tensors that the kernel can read, and a `Late` of their `Measures`."""
    batch, addresses = located.batch(device, _CHECKSUMS)
    if not batch.positions:
        return [], None
    stream, count = stream_of(device), len(batch.positions)
    table = batch.table.at(device, stream, addresses)
    sums = torch.empty(2 * table.programs, dtype=torch.int64, device=device)
    totals = sums if table.programs == count else sums.new_empty(2 * count)
    keys, byte_values = _checksum_constants(device, stream)
    with _current(device):
        _launch(kernels.checksum_spans, table.programs, 1, table, count, keys, byte_values, sums)
        if totals is not sums:
            _launch(kernels.add_checksums, count, 8, table, count, sums, totals)
    return batch.positions, fetch(_measures, totals)


def sketches(device: Any, located: Located) -> tuple[Sequence[int], Any]:
    """The positions that the kernel can read, and on the device a record's values for each."""
    batch, addresses = located.batch(device, _SKETCHES)
    if not batch.positions:
        return [], None
    stream, count = stream_of(device), len(batch.positions)
    table = batch.table.at(device, stream, addresses)
    sums = torch.empty(max(1, table.programs), _VALUES, dtype=torch.float32, device=device)
    records = sums.new_empty(count, _VALUES)
    with _current(device):
        if table.programs:
            constants = _sketch_constants(device, stream)
            _launch(kernels.sketch_tiles, table.programs, 8, table, count, *constants, sums)
        _launch(kernels.add_sketches, count, 4, table, sums, records)
    return batch.positions, records


def projections(
    device: Any, located: Located, seed: int, sign: int, totals: Any
) -> tuple[Sequence[int], None]:
    """The positions that the kernel can read. It adds to those rows of `totals`."""
    batch, addresses = located.batch(device, _PROJECTIONS)
    if batch.table.programs:
        stream = stream_of(device)
        table = batch.table.at(device, stream, addresses)
        arguments = len(batch.positions), _checksum_constants(device, stream)[0], seed, sign, totals
        with _current(device):
            _launch(kernels.project_spans, table.programs, 4, table, *arguments)
    return batch.positions, None


def _launch(kernel: Any, programs: int, warps: int, table: Table, *arguments: Any) -> None:
    # Said outright, since Triton's default is changing and it warns of that.
    kernel[(programs,)](table.on_device, *arguments, num_warps=warps, enable_fp_fusion=True)


def _row(form: Form, columns: int = 0) -> Row | None:
    axes = _CONTIGUOUS if form.is_contiguous else _three_axes(form.shape, form.strides)
    kind = _KINDS.get(form.dtype)
    return None if kind is None or axes is None else (form.numel, kind, axes, columns)


def _sketch_row(form: Form) -> Row | None:
    height, width = matrix_shape(form.shape)
    return _row(form, 0 if height == 1 else width) if form.dtype in FLOATS else None


def _projection_rows(rows: list[Row], positions: Sequence[int]) -> _Rows:
    return _Rows([(*row[:3], position) for row, position in zip(rows, positions)], _projected)


_CHECKSUMS = Reader(
    lambda form: _row(form) if form.numel else None, lambda rows, _: _Rows(rows, _spans)
)
_SKETCHES = Reader(_sketch_row, lambda rows, _: _Rows(rows, _tiles))
_PROJECTIONS = Reader(_sketch_row, _projection_rows)


def _three_axes(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Enough for channels-last, transposed and sliced tensors, once neighbours are merged."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size != 1:
            axes.append((size, stride))
    if len(axes) > 3 or math.prod(shape) >= 2**30:  # the kernel divides in 32 bits
        return None
    sizes, steps = zip(*[(1, 0)] * (3 - len(axes)), *axes)
    return (*sizes[1:], *steps)


def _spans(count: int, kind: int, columns: int) -> int:
    return -(-(count << (DTYPES[kind] is torch.int64)) // _SPAN)


def _projected(count: int, kind: int, columns: int) -> int:
    return -(-count // int(kernels.PROJECTED.value))


def _tiles(count: int, kind: int, columns: int) -> int:
    columns = columns or _WIDTH
    return -(-count // (columns * _HEIGHT)) * -(-columns // _WIDTH)


class _Rows:
    """A kernel's table, but for the addresses."""

    def __init__(self, rows: Sequence[Row], programs_for: Callable[[int, int, int], int]) -> None:
        numbers, self.programs = array("q"), 0
        for count, kind, axes, columns in rows:
            numbers.extend((self.programs, 0, count, kind, *axes, columns))
            self.programs += programs_for(count, kind, columns)
        numbers.append(self.programs)
        self._numbers = numbers.tobytes()

    def at(self, device: Any, stream: int, addresses: array[int]) -> Table:
        return Table(_uploaded(device, stream, self._numbers, addresses.tobytes()), self.programs)


@functools.lru_cache(maxsize=32)
def _uploaded(device: Any, stream: int, rows: bytes, addresses: bytes) -> Any:
    """Most steps find their tensors where the last one did, and upload nothing."""
    numbers = array("q", rows)
    numbers[kernels.ADDRESS.value :: kernels.FIELDS.value] = array("q", addresses)
    return upload(numbers, device)


def _measures(totals: Any) -> Measures:
    packed = ctypes.string_at(totals.data_ptr(), 8 * totals.numel())
    digests, squares = packed[: len(packed) // 2], packed[len(packed) // 2 :]
    # A kernel that is forced on without its self-test may leave any bits there.
    norms = map(math.sqrt, map(abs, array("d", squares)))
    return Measures(array("Q", digests), array("d", norms))


@functools.cache
def _checksum_constants(device: Any, stream: int) -> tuple[Any, Any]:
    every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    values = [every_byte.view(value_dtype(dtype)).float() for dtype in DTYPES[len(_WIDE) :]]
    keys = array("i", column_keys(torch.device("cpu")).tolist())
    return immortal((upload(keys, device), upload(array("f", torch.cat(values).tolist()), device)))


@functools.cache
def _sketch_constants(device: Any, stream: int) -> tuple[Any, Any]:
    keys = array("f")
    for column in range(_WIDTH):
        angles = [2 * math.pi * (column * one % MODULUS) / MODULUS for one in FREQUENCIES]
        keys.extend([*map(math.cos, angles), *map(math.sin, angles)])
    lanes = [(*rates, (*FREQUENCIES, 0).index(rates[-1])) for rates in rates_of_components()]
    lanes += [(0, 0, 0, len(FREQUENCIES))] * (_LANES - len(lanes))  # the plain sum
    numbers = array("q", [number for line in zip(*lanes) for number in line])
    return immortal((upload(keys, device), upload(numbers, device)))


def _current(device: Any) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
