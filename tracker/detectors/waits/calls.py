"""A collective, send or receive as one rank issued it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

# Every rank must give these the same number of values, of the same type.
_SIZED = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "send", "recv"}
# And these, whose tensors only a `call` event gives alike for the root and the others.
_ROOTED = {"gather", "scatter"}

Counts = int | tuple[int, ...]  # by rank in the group, or one for all


@dataclass(frozen=True)
class Call:
    op: str
    step: int | None = None
    group: str | None = None
    seq: int = 0
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    options: str | None = None
    peer: int | None = None
    tag: int = 0
    site: str | None = None
    backend: str | None = field(default=None, compare=False)  # None for gloo
    started: bool = field(default=False, compare=False)  # its GPU is known to have come to it
    after: int = 0  # stands for the call before it
    members: tuple[int, ...] | None = None  # of a group that is being formed
    # Where ranks exchange parts of any size: the values for and from each, and its own place.
    sends: Counts | None = None
    receives: Counts | None = None
    place: int | None = None

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> Self:
        known = ((key.name, entry[key.name]) for key in fields(cls) if key.name in entry)
        typed: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in known}
        return cls(**typed)

    def to_json(self) -> dict[str, Any]:
        told = vars(self) | {"after": None, "tag": self.tag or None, "started": None, "place": None}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in told.items() if v is not None}

    @property
    def is_transfer(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def is_uneven(self) -> bool:
        return isinstance(self.sends, tuple) or isinstance(self.receives, tuple)

    @property
    def signature(self) -> tuple[Any, ...]:
        """What must be equal on the ranks that take part."""
        op = "transfer" if self.is_transfer else self.op
        is_sized = self.op in _SIZED or (self.op in _ROOTED and self.after)
        if not is_sized or self.shape is None or self.sends is not None:
            return op, None, None, self.options
        return op, math.prod(self.shape), self.dtype, self.options

    def conflicts_with(self, other: Self) -> bool:
        pairs = zip(self.signature, other.signature, strict=True)
        if any(a != b and a is not None and b is not None for a, b in pairs):
            return True
        if self.sends is None or other.sends is None:
            return False
        passed = (self.passes_to(other), other.passes_to(self))
        return self.dtype != other.dtype or any(sent != expected for sent, expected in passed)

    def passes_to(self, other: Self) -> tuple[int | None, int | None]:
        """How many values this rank sends to another, and how many that one expects."""
        return _count(self.sends, other.place), _count(other.receives, self.place)

    @property
    def where(self) -> str:
        """`all_reduce at train.py:12`."""
        return f"{self.op} at {self.site}" if self.site else self.op

    @property
    def what(self) -> str:
        """`all_reduce (sum) of float32 [4, 8] at train.py:12`."""
        options = f" ({self.options})" if self.options else ""
        tensor = "" if self.shape is None else f" of {self.dtype} {list(self.shape)}"
        if self.is_uneven:
            tensor = f" of {self.dtype} in uneven parts"
        return f"{self.op}{options}{tensor}" + (f" at {self.site}" if self.site else "")


def _count(counts: Counts | None, place: int | None) -> int | None:
    return counts[place or 0] if isinstance(counts, tuple) else counts
