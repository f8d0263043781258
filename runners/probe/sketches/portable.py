"""Sketches with torch operations alone: two matrix products per tile, in bounded memory."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

from ..device.cuda import stream_of
from .definition import FREQUENCIES, MODULUS, matrix_shape

# Values converted at a time. A CPU wants its cache; an accelerator, few launches.
HOST_TILE, DEVICE_TILE = 1 << 18, 1 << 22
SIDE = 4096  # the most rows or columns in a tile
STACKED = 1 << 15  # tensors up to this size are stacked, since each call costs more than its work

CACHE_BYTES = 4 << 20
# Column keys have the eight frequencies and 0. Row keys have those, then the eight times a width.
COLUMN_KEYS, ROW_KEYS = 9, 17
_ZERO, _FLAT = 8, 9

# Each component's (row key, column key), for a matrix and for a vector folded into rows.
_MATRIX = [
    *((k ^ 1, k) for k in range(8)),
    *((_FLAT + k, k) for k in range(4)),
    *((_ZERO, k) for k in range(3)),
    *((k, _ZERO) for k in range(3)),
]
_FOLDED = [*((_FLAT + k, k) for k in (*range(8), *range(4), *range(3))), *[(_ZERO, _ZERO)] * 3]


def sketch_on(device: Any, tensors: dict[int, Any]) -> tuple[list[int], Any]:
    """The positions, and a row of values for each."""
    torch = sys.modules["torch"]
    # A job may let float32 products round to TF32 or bfloat16, and that setting is not ours.
    dtype = torch.float64 if device.type in ("cpu", "cuda") and rounds_products() else torch.float32
    keys = _keys(device, stream_of(device), dtype)
    alike: dict[Any, list[int]] = {}
    positions, rows = [], []
    with torch.no_grad(), without_autocast(device):
        for position, tensor in tensors.items():
            size = tensor.numel()
            small = 0 < size <= STACKED and not tensor.is_sparse
            if small and max(matrix_shape(tensor.shape)) <= SIDE:
                alike.setdefault((tensor.shape, tensor.dtype), []).append(position)
            else:
                positions.append(position)
                rows.append(_of_one(tensor, keys))
        for (shape, _), group in alike.items():
            height, width = matrix_shape(shape)
            count = min(256, max(1, _tile(keys) // (height * max(width, 2 * COLUMN_KEYS))))
            for start in range(0, len(group), count):
                batch = group[start : start + count]
                positions += batch
                rows.append(_of_stack([tensors[position] for position in batch], keys))
        return positions, torch.cat(rows)


def _tile(holder: Any) -> int:
    return HOST_TILE if holder.device.type == "cpu" else DEVICE_TILE


def _of_stack(tensors: list[Any], keys: Keys) -> Any:
    torch = sys.modules["torch"]
    rows, columns = matrix_shape(tensors[0].shape)
    stack = torch.stack(tensors).to(keys.dtype).reshape(len(tensors), rows, columns)
    by_rows = stack @ keys.span(0, columns)
    row_keys = keys.span(0, rows, columns).T
    # On a GPU, torch gives a batch of outer products to a Triton kernel, which may fail to build.
    products = row_keys * by_rows if rows == 1 else row_keys @ by_rows
    norms = torch.linalg.vector_norm(torch.linalg.vector_norm(stack, dim=2), dim=1, keepdim=True)
    return torch.cat([norms, products.flatten(1) @ keys.of_matrix], 1)


def _of_one(tensor: Any, keys: Keys) -> Any:
    torch = sys.modules["torch"]
    rows, columns = matrix_shape(tensor.shape)
    folded = rows == 1 and not tensor.is_sparse
    selection = keys.of_folded if folded else keys.of_matrix
    # Summed in float64 where the device has it: float32 loses digits over thousands of tiles.
    wide = torch.float64 if tensor.is_cpu else keys.dtype
    products = torch.zeros(len(selection), dtype=wide, device=keys.device)
    squares = torch.zeros((), dtype=wide, device=keys.device)
    blocks: Iterator[tuple[Any, Any]] = _folded(tensor) if folded else _blocks(tensor)
    for block, where in blocks:
        for top, left, tile in _tiles(block):
            if tensor.is_sparse:
                row_keys = keys.at(where[top : top + len(tile)], columns)
            else:
                row_keys = keys.span(where + top, len(tile), SIDE if folded else columns)
            tile = tile.to(keys.dtype)
            products += (row_keys.T @ (tile @ keys.span(left, tile.shape[1]))).view(-1)
            squares += torch.linalg.vector_norm(tile, dim=1).square().sum()
    norm = squares.sqrt().to(keys.dtype)[None]
    return torch.cat([norm, products.to(keys.dtype) @ selection])[None]


def _folded(vector: Any) -> Iterator[tuple[Any, int]]:
    """A vector as rows of SIDE values, and the shorter row that is left."""
    flat = vector.reshape(-1)
    rows = len(flat) // SIDE
    yield flat[: rows * SIDE].reshape(rows, SIDE), 0
    yield flat[rows * SIDE :][None], rows


def _blocks(tensor: Any) -> Iterator[tuple[Any, Any]]:
    """The matrix as blocks of rows, each with the index of its first row, or of every row."""
    rows, columns = matrix_shape(tensor.shape)
    if tensor.is_sparse:
        yield tensor.values(), tensor.indices()[0]
    elif tensor.dim() <= 2 or tensor.is_contiguous():
        yield tensor.reshape(rows, columns), 0
    else:  # reshaping copies, so take a slab at a time
        count = max(1, _tile(tensor) * len(tensor) // tensor.numel())
        for start in range(0, len(tensor), count):
            yield tensor[start : start + count].reshape(-1, columns), start * rows // len(tensor)


def _tiles(block: Any) -> Iterator[tuple[int, int, Any]]:
    rows, columns = block.shape
    height = min(SIDE, _tile(block) // max(1, min(columns, SIDE)))
    for left in range(0, columns, SIDE):
        for top in range(0, rows, height):
            yield top, left, block[top : top + height, left : left + SIDE]


@functools.lru_cache(maxsize=16)
def _keys(device: Any, stream: int, dtype: Any) -> Keys:
    return Keys(device, dtype)


def rounds_products() -> bool:
    try:
        return bool(sys.modules["torch"].get_float32_matmul_precision() != "highest")
    except RuntimeError:  # raised once the job has chosen a precision per backend
        return True


def without_autocast(device: Any) -> Any:
    torch = sys.modules["torch"]
    if torch._C._is_any_autocast_enabled():
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


class Keys:
    """The cosines and sines that a sketch multiplies by, on one device."""

    def __init__(self, device: Any, dtype: Any) -> None:
        self.device, self.dtype = device, dtype
        self._frequencies = self._send([*FREQUENCIES, 0], sys.modules["torch"].int64)
        self.of_matrix = self._send(_selection(_MATRIX), dtype)
        self.of_folded = self._send(_selection(_FOLDED), dtype)
        self._cache: dict[tuple[int, int, int | None], Any] = {}
        self._cached_bytes = 0

    def span(self, start: int, length: int, width: int | None = None) -> Any:
        """Keys of consecutive columns, or of consecutive rows of a matrix that has this width."""
        keys = self._cache.get((start, length, width))
        if keys is None:
            indices = sys.modules["torch"].arange(start, start + length, device=self.device)
            keys = self.at(indices, width)
            size = keys.numel() * keys.element_size()
            if self._cached_bytes + size > CACHE_BYTES:
                self._cache.clear()
                self._cached_bytes = 0
            self._cache[start, length, width] = keys
            self._cached_bytes += size
        return keys

    def at(self, indices: Any, width: int | None = None) -> Any:
        torch = sys.modules["torch"]
        frequencies = self._frequencies
        if width is not None:
            frequencies = torch.cat([frequencies, frequencies[:_ZERO] * width & (MODULUS - 1)])
        # Whole turns are dropped in integers, so far indices are as precise as near ones.
        turns = (indices[:, None] * frequencies).bitwise_and_(MODULUS - 1)
        angles = turns.sub_(MODULUS // 2).to(self.dtype).mul_(2 * math.pi / MODULUS)
        return torch.cat([angles.cos(), angles.sin()], 1).neg_()

    def _send(self, values: Any, dtype: Any) -> Any:
        tensor = sys.modules["torch"].tensor(values, dtype=dtype, device="cpu")
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)


def _selection(components: list[tuple[int, int]]) -> list[list[float]]:
    """A matrix that turns the products of all row and column keys into the sum and components."""
    table = [[0.0] * (1 + 2 * len(components)) for _ in range(4 * ROW_KEYS * COLUMN_KEYS)]

    def product(row: int, column: int) -> list[float]:
        return table[row * 2 * COLUMN_KEYS + column]

    product(_ZERO, _ZERO)[0] = 1
    for index, (row, column) in enumerate(components):
        real, imaginary = 1 + 2 * index, 2 + 2 * index
        product(row, column)[real] = 1
        product(row + ROW_KEYS, column + COLUMN_KEYS)[real] = -1
        product(row, column + COLUMN_KEYS)[imaginary] = 1
        product(row + ROW_KEYS, column)[imaginary] = 1
    return table
