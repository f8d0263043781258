"""Turns a table that a script logs into events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable

from ... import limits
from ...device import tensors
from ...events import MediaEvent
from ...masking import mask_printed
from .values import MAX_INTEGER, is_tensor, plain, warn_of_limit

# Stores a value that is an image, a sound or a video, and returns its cell; or returns None.
MediaCell = Callable[[Any], "dict[str, Any] | None"]

_EVENT_SIZE = 1 << 20  # characters, roughly
_MAX_CELL_VALUES = 100_000
_MISSING = ("NAType", "NaTType")  # pandas'


def table_events(
    key: str,
    step: int | None,
    columns: Iterable[Any],
    rows: Sequence[Iterable[Any]],
    media_cell: MediaCell = lambda value: None,
    first_row: int = 0,
    incremental: bool = False,
) -> Iterator[MediaEvent]:
    """One event, or several for a long table."""
    names, cells = _distinct(mask_printed(str(name)) for name in columns), _Cells(media_cell)
    if len(rows) > limits.TABLE_ROWS:
        warn_of_limit(f"only the first {limits.TABLE_ROWS:,} rows of table {key!r} are logged")
        rows = rows[: limits.TABLE_ROWS]

    def event(start: int, part: list[list[Any]]) -> MediaEvent:
        return MediaEvent(
            step=step,
            key=key,
            kind="table",
            columns=names,
            rows=part,
            first_row=start,
            incremental=incremental,
        )

    part: list[list[Any]] = []
    for row in rows:
        if cells.size > _EVENT_SIZE:
            yield event(first_row, part)
            first_row, part, cells.size = first_row + len(part), [], 0
        part.append(list(map(cells.convert, row)))
    yield event(first_row, part)


def media_cell(kind: str, file: str, caption: str | None) -> dict[str, Any]:
    return {"_type": kind, "file": file, **({} if caption is None else {"caption": caption})}


def is_dataframe(value: Any) -> bool:
    """Of pandas or Polars."""
    return any(kind.__name__ == "DataFrame" for kind in type(value).__mro__)


def rows_of(dataframe: Any) -> list[Any]:
    is_pandas = hasattr(type(dataframe), "itertuples")
    return list(dataframe.itertuples(index=False, name=None) if is_pandas else dataframe.rows())


def _distinct(columns: Iterable[Any]) -> list[str]:
    names: dict[str, None] = {}
    for column in columns:
        name = given = _text(str(column))
        copies = 0
        while name in names:
            copies += 1
            name = f"{given}_{copies}"
        names[name] = None
    return list(names)


def _text(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()


class _Cells:
    """Makes JSON data of cells, and adds up their size."""

    def __init__(self, media_cell: MediaCell) -> None:
        self.size = 0
        self._media_cell = media_cell
        self._left = 0

    def convert(self, value: Any) -> Any:
        self._left = _MAX_CELL_VALUES
        try:
            return self._converted(value, ())
        except Exception as error:  # the job's own object, which may raise anything
            name = type(value).__name__
            warn_of_limit(f"a table's cell is stored as '<{name}>': {error}")
            return f"<{name}>"

    def _converted(self, value: Any, within: tuple[int, ...]) -> Any:
        self.size += 12
        if isinstance(value, str):
            self.size += len(value)
            return _text(str(value))
        if value is None or type(value) in (bool, float):
            return value
        if type(value) is int:
            return value if -MAX_INTEGER <= value < MAX_INTEGER else str(value)
        if isinstance(value, (Mapping, list, tuple)):
            self._count(len(value))
            if id(value) in within or len(within) >= limits.NESTING:
                raise ValueError(f"it is nested over {limits.NESTING} levels")
            within = (*within, id(value))
            if isinstance(value, Mapping):
                items = (self._converted(item, within) for item in value.values())
                return dict(zip(_distinct(value), items))
            return [self._converted(item, within) for item in value]
        if (cell := self._media_cell(value)) is not None:
            return cell
        if type(value).__name__ in _MISSING:
            return None
        if hasattr(value, "tolist") and hasattr(value, "shape"):
            return self._converted(self._listed(value), within)
        return plain(value)

    def _listed(self, array: Any) -> Any:
        if is_tensor(array) and (array := tensors.local(array)) is None:
            raise ValueError("the tensor holds no values that can be read")
        self._count(array.numel() if is_tensor(array) else array.size, keep=False)
        is_time = getattr(array.dtype, "kind", "") in ("M", "m")  # which would become an integer
        return (array.astype(str) if is_time else array).tolist()

    def _count(self, values: int, keep: bool = True) -> None:
        if values > self._left:
            raise ValueError(f"it is over the limit of {_MAX_CELL_VALUES:,} values")
        self._left -= values if keep else 0
