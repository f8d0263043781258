"""Arithmetic on sketches: moving a shard to its place, adding shards up, and distances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker.logs.arrays import unpack
from tracker.runners.probe.sketches import definition
from tracker.runners.probe.sketches.definition import COLUMN_SUMS, FLAT, GRID, MODULUS, ROW_SUMS

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Shape = tuple[int, int]

SUM = definition.COMPONENTS  # the plain sum is kept as one more component, of frequency 0
_MIN_VALUES = 8


def _flags(*families: slice) -> Flags:
    flags = np.zeros(SUM + 1, bool)
    flags[SUM] = True
    for family in families:
        flags[family] = True
    return flags


_EVERY = _flags(GRID, FLAT, COLUMN_SUMS, ROW_SUMS)
_TRANSPOSED = [*(k ^ 1 for k in range(8)), *range(8, 12), 15, 16, 17, 12, 13, 14, SUM]


@cache
def _frequencies(columns: int) -> NDArray[np.int64]:
    return np.array([*definition.frequencies(columns), (0, 0)], np.int64)


def _phase_shift(columns: int, top: int, left: int) -> NDArray[np.complex128]:
    turns = _frequencies(columns) @ np.array([top % MODULUS, left % MODULUS]) % MODULUS
    return np.exp(2j * np.pi * turns / MODULUS)


@dataclass(frozen=True, eq=False)
class Sketch:
    """Sketches of a matrix, or of an array of matrices of one shape."""

    shape: Shape
    values: NDArray[np.complex128]  # the components are the last axis
    squares: Floats  # the squared norm; NaN where it is not known
    seen: Flags  # False where nothing was recorded
    valid: Flags  # the components that still mean something

    @classmethod
    def from_records(cls, shape: Shape, records: NDArray[Any], seen: Flags) -> Self:
        """From stored records without their positions."""
        wide = records.astype(np.float64)
        components = np.ascontiguousarray(wide[..., 2:]).view(np.complex128)
        values = np.concatenate([components, wide[..., 1:2].astype(np.complex128)], -1)
        return cls(shape, values, wide[..., 0] ** 2, seen, _EVERY)

    def __getitem__(self, index: Any) -> "Sketch":
        picked = self.values[index], self.squares[index], self.seen[index]
        return Sketch(self.shape, *picked, self.valid)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def depends_on_order(self) -> bool:
        return bool(self.valid[GRID].any() or self.valid[FLAT].any())

    @property
    def can_be_multiple(self) -> bool:
        """Few values, or sums alone, can be a multiple of others by chance."""
        sums = self.valid.sum() > 1 and 1 not in self.shape
        return self.size >= _MIN_VALUES and bool(self.depends_on_order or sums)

    def restricted_to(self, valid: Flags) -> "Sketch":
        return replace(self, valid=self.valid & valid)

    def only(self, seen: Any) -> "Sketch":
        return replace(self, seen=self.seen & seen)

    def placed(self, whole: Shape, top: int | None, left: int | None) -> "Sketch":
        """As part of a larger matrix. With None, its rows or columns lie anywhere in it."""
        valid = self.valid.copy()
        if top is None:
            valid &= _flags(COLUMN_SUMS)
        if left is None:
            valid &= _flags(ROW_SUMS)
        if self.shape[0] > 1 and self.shape[1] != whole[1]:
            valid[FLAT] = False
        values = self.values * _phase_shift(whole[1], top or 0, left or 0)
        return replace(self, shape=whole, values=values, valid=valid if self.size else _EVERY)

    def flattened(self) -> "Sketch":
        if self.shape[0] == 1:
            return self
        return replace(self, shape=(1, self.size), valid=self.valid & _flags(FLAT))

    def transposed(self) -> "Sketch":
        valid = self.valid[_TRANSPOSED] & _flags(GRID, COLUMN_SUMS, ROW_SUMS)
        values = self.values[..., _TRANSPOSED]
        return replace(self, shape=self.shape[::-1], values=values, valid=valid)

    def times(self, factor: Any) -> "Sketch":
        factors = np.asarray(factor, float)
        values = self.values * factors[..., None]
        return replace(self, values=values, squares=self.squares * factors**2)

    def __add__(self, other: "Sketch") -> "Sketch":
        """The sum of matrices that may overlap, whose norm cannot be known."""
        squares = np.full_like(self.squares, np.nan)
        seen, valid = self.seen & other.seen, self.valid & other.valid
        return Sketch(self.shape, self.values + other.values, squares, seen, valid)

    def __sub__(self, other: "Sketch") -> "Sketch":
        return self + other.times(-1)

    def norm(self) -> Floats:
        """The exact norm where it is known, or else an estimate."""
        return np.where(np.isnan(self.squares), self._estimate(), np.sqrt(self.squares))

    def magnitude(self) -> Floats:
        """What a distance is relative to: `distance(x, 2 * x)` is just this."""
        return np.fmax(self.norm(), self._estimate())

    def _estimate(self) -> Floats:
        # Each component's square has the squared norm as its expectation. Sums along rows or
        # columns are a last resort, since errors that lean one way pile up in them.
        used = self.valid & _flags(GRID, FLAT) if self.depends_on_order else self.valid.copy()
        used[SUM] = not used[:SUM].any()
        spread = np.sqrt(np.mean(np.abs(self.values[..., used]) ** 2, -1))
        # No component can exceed the norm by more than this, which shows a constant shift.
        bound = np.abs(self.values[..., self.valid]).max(-1) / np.sqrt(max(self.size, 1))
        estimate: Floats = np.maximum(spread, bound)
        return estimate


def stored_records(packed: str | None) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """The positions in a field of sketches, and their records."""
    table = unpack(packed or "", "<f4").reshape(-1, definition.RECORD)
    return table[:, 0].astype(np.intp), table[:, 1:]


def joined(parts: Sequence[Sketch]) -> Sketch:
    """The whole, from placed parts that do not overlap."""
    return Sketch(
        parts[0].shape,
        np.sum([part.values for part in parts], 0),
        np.sum([part.squares for part in parts], 0),
        np.all([part.seen for part in parts if part.size] or [parts[0].seen], 0),
        np.all([part.valid for part in parts], 0),
    )


def distance(a: Sketch, b: Sketch) -> Floats:
    """An estimate of the L2 norm of a - b."""
    return np.fmax((a - b).norm(), np.abs(np.sqrt(a.squares) - np.sqrt(b.squares)))


def relative_distance(a: Sketch, b: Sketch) -> Floats:
    sizes = np.maximum(a.restricted_to(b.valid).magnitude(), b.restricted_to(a.valid).magnitude())
    return distance(a, b) / np.where(sizes == 0, 1, sizes)


def ratio(a: Sketch, b: Sketch) -> Floats:
    """The factor that takes a nearest to b, if b is a multiple of a."""
    a, b = a.restricted_to(b.valid), b.restricted_to(a.valid)
    overlap = (a.values.conj() * b.values)[..., a.valid].real.sum(-1)
    exact = ~np.isnan(a.squares + b.squares)
    old, new = (np.where(exact, np.sqrt(side.squares), side._estimate()) for side in (a, b))
    factor: Floats = np.where(overlap < 0, -new, new) / np.where(old == 0, np.inf, old)
    return factor
