"""The rows of a `parameters` event, decoded once for all the ranks that list the same ones.

Shards of one model differ only in their offsets, so those are cut out of the text and kept apart.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import msgspec

from tracker.runners.probe.events import ParameterRow

Offset = tuple[int, ...]

# Within a JSON string a quotation mark is escaped, so this matches no name.
_OFFSET = re.compile(rb',"offset":(\[[-0-9,]*\])')
_decode_rows = msgspec.json.Decoder(tuple[ParameterRow, ...], strict=False).decode
_decode_offsets = msgspec.json.Decoder(list[Offset]).decode


@dataclass(frozen=True, eq=False)
class CommonRows:
    """Ranks that share one of these can share whatever follows from it."""

    rows: tuple[ParameterRow, ...]  # with no offsets
    shards: tuple[int, ...]  # the positions of those that have one


@dataclass(frozen=True, eq=False)
class ParameterRows(Sequence[ParameterRow]):
    common: CommonRows
    offsets_json: bytes  # one for each of the `shards`; a tenth of the size of their tuples

    @classmethod
    def decode(cls, text: bytes) -> Self:
        """Raises `ValueError` unless the text is as the probe writes it."""
        parts = _OFFSET.split(text)
        rows = cls(_common(b',"offset":[]'.join(parts[::2])), b"[%b]" % b",".join(parts[1::2]))
        rows.offsets()
        return rows

    @classmethod
    def of(cls, rows: Sequence[ParameterRow]) -> Self:
        """Rows that were not decoded here are not shared."""
        if isinstance(rows, cls):
            return rows
        offsets = {at: list(row.offset) for at, row in enumerate(rows) if row.offset is not None}
        common = CommonRows(tuple(_with_offset(row, None) for row in rows), tuple(offsets))
        return cls(common, msgspec.json.encode(list(offsets.values())))

    def offsets(self) -> dict[int, Offset]:
        """By position."""
        return dict(zip(self.common.shards, _decode_offsets(self.offsets_json), strict=True))

    def __len__(self) -> int:
        return len(self.common.rows)

    @cached_property
    def _rows(self) -> list[ParameterRow]:
        offsets = {at: list(offset) for at, offset in self.offsets().items()}
        return [_with_offset(row, offsets.get(at)) for at, row in enumerate(self.common.rows)]

    def __getitem__(self, position: Any) -> Any:
        return self._rows[position]

    def __eq__(self, other: object) -> bool:
        return self._rows == other

    def as_dict(self) -> list[dict[str, Any]]:
        """As `Record` asks of a field that is no plain JSON."""
        return [row.as_dict() for row in self]


@lru_cache(maxsize=64)
def _common(text: bytes) -> CommonRows:
    rows = _decode_rows(text)
    shards = tuple(at for at, row in enumerate(rows) if row.offset is not None)
    for at in shards:
        rows[at].offset = None
    return CommonRows(rows, shards)


def _with_offset(row: ParameterRow, offset: Sequence[int] | None) -> ParameterRow:
    fields: dict[str, Any] = vars(row) | {"offset": offset}
    return ParameterRow(**fields)
