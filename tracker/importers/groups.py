"""Groups the rows of arrays, as a dict would group them one by one."""

from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

Index = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Steps = NDArray[np.int64]  # `NO_STEP` where there is none


def numbered(first: Index, *others: Index) -> Index:
    """Numbers the rows' different combinations from 0, in the order in which they first occur."""
    found = None
    for keys in (first, *others):
        if len(keys) and keys.min() != keys.max():
            own = _numbered(keys)
            found = own if found is None else _numbered(found.astype(np.int64) << 32 | own)
    return np.zeros(len(first), np.int32) if found is None else found


def _numbered(keys: Index) -> Index:
    if rises(keys):
        return np.arange(len(keys), dtype=np.int32)
    return codes_of(as_arrow(keys))[0]


def as_arrow(values: Index) -> Any:
    """`pyarrow.array` would import pandas, which takes longer than most imports."""
    kind, buffer = pyarrow.from_numpy_dtype(values.dtype), np.ascontiguousarray(values)
    return pyarrow.Array.from_buffers(kind, len(values), [None, pyarrow.py_buffer(buffer)])


def as_numpy(array: Any) -> NDArray[Any]:
    """Of an Arrow array of numbers without nulls. `to_numpy` would import pandas too."""
    return np.from_dlpack(array)


def codes_of(array: Any) -> tuple[Index, Any]:
    """For an Arrow array without nulls: each value's place among its different ones, and those."""
    encoded = array.dictionary_encode()
    return as_numpy(encoded.indices), encoded.dictionary


def firsts(groups: Index) -> Index:
    """Where each group of `numbered` first occurs."""
    end = int(groups.argmax()) + 1 if len(groups) else 0  # often near the start
    return np.flatnonzero(changes(np.maximum.accumulate(groups[:end])))


def changes(values: NDArray[Any]) -> Mask:
    """Whether each value differs from the one before. The first does."""
    found = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=found[1:])
    return found


def rises(values: NDArray[Any]) -> bool:
    return bool((values[1:] > values[:-1]).all())


def in_order(groups: Index) -> Index:
    """The rows by group, and within each as they came."""
    is_few = groups.max(initial=0) < 1 << 16  # NumPy sorts 16 bits in linear time
    return np.argsort(groups.astype(np.uint16) if is_few else groups, kind="stable")


def members(groups: Index, count: int = 0) -> list[Index]:
    """The rows of each group, of at least `count`."""
    ends = np.bincount(groups, minlength=count).cumsum().tolist()
    order = in_order(groups) if len(ends) > 1 else np.arange(len(groups))
    return [order[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def places(groups: Index) -> NDArray[np.int64]:
    """How many rows of its group come before each row."""
    sizes, found = np.bincount(groups), np.empty(len(groups), np.int64)
    found[in_order(groups)] = np.arange(len(groups)) - (sizes.cumsum() - sizes).repeat(sizes)
    return found


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Sorted. `np.unique` is several times slower on steps, which are nearly in order."""
    ordered = np.sort(values, kind="stable")
    return ordered[changes(ordered)]
