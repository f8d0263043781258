"""A collective, send or receive as one rank issued it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

# Every rank must give these the same number of values, of the same type.
_SIZED = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "send", "recv"}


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

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> Self:
        known = ((key.name, entry[key.name]) for key in fields(cls) if key.name in entry)
        typed: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in known}
        return cls(**typed)

    def to_json(self) -> dict[str, Any]:
        told = vars(self) | {"after": None, "tag": self.tag or None, "started": None}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in told.items() if v is not None}

    @property
    def is_transfer(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def signature(self) -> tuple[Any, ...]:
        """What must be equal on the ranks that take part."""
        op = "transfer" if self.is_transfer else self.op
        if self.op not in _SIZED or self.shape is None:
            return op, None, None, self.options
        return op, math.prod(self.shape), self.dtype, self.options

    def conflicts_with(self, other: Self) -> bool:
        pairs = zip(self.signature, other.signature, strict=True)
        return any(a != b and a is not None and b is not None for a, b in pairs)

    @property
    def where(self) -> str:
        """`all_reduce at train.py:12`."""
        return f"{self.op} at {self.site}" if self.site else self.op

    @property
    def what(self) -> str:
        """`all_reduce (sum) of float32 [4, 8] at train.py:12`."""
        options = f" ({self.options})" if self.options else ""
        tensor = "" if self.shape is None else f" of {self.dtype} {list(self.shape)}"
        return f"{self.op}{options}{tensor}" + (f" at {self.site}" if self.site else "")
