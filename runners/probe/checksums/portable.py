"""Measures with torch operations alone: the reference, and the path wherever no kernel serves.

Tensors are cut into pieces, which are padded to whole blocks and packed into one batch. So scratch
memory is bounded, and many small tensors share each operation.
"""

from __future__ import annotations

import functools
import sys
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from ..device.cuda import stream_of, upload
from ..device.readback import fetch
from ..sketches.portable import without_autocast
from .definition import (
    BLOCK,
    MASK,
    SCALES,
    Measures,
    block_keys,
    column_keys,
    norm_of,
    value_dtype,
    word_dtype,
)

# Words in a batch, each of which takes up to 16 bytes. A CPU wants its cache; a GPU, few launches.
BATCH = {"cpu": 1 << 18, "cuda": 1 << 21}
MAX_BLOCKS = 1 << 16  # whose sums wait to be added to their tensors'
MIN_STACK = 32  # tensors of one block and one shape, which then take no operation each


def measure_alike(tensors: Sequence[Any]) -> Any:
    """`Measures`, or a `Late` of them, of tensors that share a dtype and a device."""
    torch = sys.modules["torch"]
    first = tensors[0]
    # Other accelerators may lack 64-bit arithmetic, so their pieces come to the host.
    device = first.device if first.is_cuda else torch.device("cpu")
    sums = _Sums(len(tensors), value_dtype(first.dtype), device)
    small: dict[Any, list[int]] = {}
    limit = BLOCK * word_dtype(first.dtype).itemsize // first.element_size()
    for owner, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided:
            sums.add_sparse(owner, tensor.detach())
        elif 0 < tensor.numel() <= limit and len(tensors) >= MIN_STACK:
            small.setdefault(tensor.shape, []).append(owner)
        else:
            sums.add_dense(owner, tensor.detach())
    for shape, owners in small.items():
        if len(owners) < MIN_STACK:
            for owner in owners:
                sums.add_dense(owner, tensors[owner].detach())
            continue
        count = max(1, BATCH[device.type] // 4 // shape.numel())
        for start in range(0, len(owners), count):
            own = owners[start : start + count]
            sums.add_stacked(own, [tensors[owner] for owner in own])
    return sums.finish()


def _to_measures(digests: Any, squares: Any) -> Measures:
    return Measures(
        array("Q", [digest & MASK for digest in digests.tolist()]),
        array("d", map(norm_of, squares.tolist())),
    )


class _Sums:
    """The digests and the sums of squares of some tensors, while they are added up."""

    def __init__(self, count: int, values: Any, device: Any) -> None:
        torch = self._torch = sys.modules["torch"]
        self._values, self._words, self._device = values, word_dtype(values), device
        self._scales = SCALES if values is torch.float64 else SCALES[:1]
        self._batch = BATCH[device.type]
        self.digests = torch.zeros(count, dtype=torch.int64, device=device)
        self.squares = torch.zeros(count, len(self._scales), dtype=torch.float64, device=device)
        self._scratch = self.digests[:0]
        self._pieces: list[Any] = []
        self._packed = 0  # words in those pieces
        # Per block: its tensor, its number there, and once its batch is done, its sums.
        self._owners, self._blocks = array("q"), array("q")
        self._block_digests: list[Any] = []
        self._block_squares: list[Any] = []

    def add_dense(self, owner: int, tensor: Any) -> None:
        start = 0
        for piece in cut(tensor, self._batch * self._words.itemsize // tensor.element_size()):
            words = self._words_of(piece)
            end = start + words.numel()
            before, after = start % BLOCK, -end % BLOCK
            if self._packed + before + words.numel() + after > self._batch:
                self._sum_batch()
            if before:
                self._pieces.append(_padding(before, self._words, self._device))
            self._pieces.append(words)
            if after:
                self._pieces.append(_padding(after, self._words, self._device))
            blocks = range(start // BLOCK, (end + after) // BLOCK)
            self._blocks.extend(blocks)
            self._owners.extend(array("q", [owner]) * len(blocks))
            self._packed += len(blocks) * BLOCK
            start = end

    def add_stacked(self, owners: list[int], tensors: list[Any]) -> None:
        """Of one shape, and at most one block each."""
        with self._torch.no_grad(), without_autocast(tensors[0].device):
            words = self._words_of(self._torch.stack(tensors)).view(len(tensors), -1)
        keys = column_keys(self._device)[: words.shape[1]]
        at = upload(array("q", owners), self._device)
        first_key = block_keys(at.new_zeros(1))
        self.digests.index_add_(0, at, (words * keys).sum(1) * first_key)
        self.squares.index_add_(0, at, self._squares_of(words.view(self._values).double()))

    def add_sparse(self, owner: int, tensor: Any) -> None:
        """Zeros add nothing, so the stored values at their positions give the dense digest."""
        torch = self._torch
        tensor = tensor.to_sparse_coo().coalesce()
        indices, values = tensor.indices(), tensor.values()
        if not values.numel():
            return
        width = values[0].numel() * values.element_size() // self._words.itemsize
        rows = max(1, self._batch // 16 // width)
        within = torch.arange(width, device=self._device)
        for first in range(0, len(values), rows):
            words = self._words_of(values[first : first + rows])
            row = words.new_zeros(len(words) // width, dtype=torch.int64)
            for size, index in zip(tensor.shape, indices[:, first : first + rows]):
                row = row * size + index.to(self._device)
            at = (row[:, None] * width + within).view(-1)
            keys = column_keys(self._device)[at % BLOCK] * block_keys(at // BLOCK)
            self.digests[owner] += (keys * words).sum()
            self.squares[owner] += self._squares_of(words.view(self._values).double()[None])[0]

    def finish(self) -> Any:
        self._sum_batch()
        self._sum_blocks()
        return fetch(_to_measures, self.digests, self.squares)

    def _words_of(self, piece: Any) -> Any:
        flat = piece.resolve_conj().resolve_neg().contiguous()
        # Not `view(-1)`: a lone element keeps any stride, which a change of dtype refuses.
        return flat.as_strided((flat.numel(),), (1,)).view(self._words).to(self._device)

    def _squares_of(self, rows: Any) -> Any:
        norm = self._torch.linalg.vector_norm
        norms = [norm(rows if scale == 1 else rows * scale, dim=1) for scale in self._scales]
        return self._torch.stack(norms, dim=1).square_()

    def _sum_batch(self) -> None:
        torch, pieces = self._torch, self._pieces
        if not pieces:
            return
        words = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(-1, BLOCK)
        if len(self._scratch) < len(words):
            self._scratch = self.digests[:0]  # frees the smaller one first
            self._scratch = self.digests.new_empty(words.shape)
        wide = self._scratch[: len(words)]
        self._block_digests.append(wide.copy_(words).mul_(column_keys(self._device)).sum(1))
        values = words.view(self._values)
        doubles = wide.view(torch.float64)[:, : values.shape[1]].copy_(values)
        self._block_squares.append(self._squares_of(doubles))
        self._pieces, self._packed = [], 0
        if len(self._blocks) >= MAX_BLOCKS:
            self._sum_blocks()

    def _sum_blocks(self) -> None:
        if not self._blocks:
            return
        cat = self._torch.cat
        owners, blocks = upload(self._owners + self._blocks, self._device).view(2, -1)
        self.digests.index_add_(0, owners, cat(self._block_digests) * block_keys(blocks))
        self.squares.index_add_(0, owners, cat(self._block_squares))
        self._owners, self._blocks = array("q"), array("q")
        self._block_digests, self._block_squares = [], []


def cut(tensor: Any, limit: int) -> Iterator[Any]:
    """Views of at most `limit` elements each, which follow one another in logical order."""
    if tensor.numel() <= limit:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(limit)
    elif tensor[0].numel() <= limit:
        yield from tensor.split(limit // tensor[0].numel())
    else:
        for row in tensor.unbind():
            yield from cut(row, limit)


def _padding(count: int, dtype: Any, device: Any) -> Any:
    return _blank_block(dtype, device, stream_of(device))[:count]


@functools.cache
def _blank_block(dtype: Any, device: Any, stream: int) -> Any:
    return sys.modules["torch"].zeros(BLOCK, dtype=dtype, device=device)
