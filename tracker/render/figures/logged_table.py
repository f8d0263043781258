"""A page of a logged table, or one of its rows in full."""

import json
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from tracker.render.figures.markup import join, table, tag
from tracker.render.figures.media import PLAYED, Source, player
from tracker.store.logged_tables import TablePage, TableQuery, TableRow

Link = Callable[..., str]  # to this page, with some parameters changed

_IN_A_CELL, _IN_FULL = 5_000, 1_000_000  # characters
_MAX_COLUMNS, _MAX_ITEMS = 100, 200
_WIDE = 40  # characters, past which a column is one of running text


def table_panel(
    page: TablePage, query: TableQuery, by_rank: bool, source: Source, here: Link
) -> Markup:
    def heading(column: str) -> Markup:
        is_sorted = column == query.sort
        order = None if is_sorted and query.descending else "desc" if is_sorted else "asc"
        arrow = is_sorted and (" ↓" if query.descending else " ↑")
        target = here(sort=order and column, order=order, offset=None)
        return tag("a", column, arrow, href=target)

    def cells(place: int, row: TableRow) -> list[object]:
        opener = tag("a", _place(page, row, by_rank), href=here(row=place), title="Open this row")
        return [opener, *(_cell(row.cells.get(name), source, _IN_A_CELL) for name in columns)]

    columns = page.columns[:_MAX_COLUMNS]
    header = [_place_title(page, by_rank), *map(heading, columns)]
    rows = [cells(place, row) for place, row in enumerate(page.rows, page.offset)]
    cut = f"The first {len(columns)} of {len(page.columns):,} columns. Open a row to see all."
    return join(table(header, rows, ".logged"), columns != page.columns and tag("p.muted", cut))


def row_panel(page: TablePage, by_rank: bool, source: Source) -> Markup:
    (row,) = page.rows
    fields = [(_place_title(page, by_rank), _place(page, row, by_rank))]
    fields += [(name, _cell(row.cells.get(name), source, _IN_FULL)) for name in page.columns]
    return tag("dl.record", [[tag("dt", name), tag("dd", value)] for name, value in fields])


def _place_title(page: TablePage, by_rank: bool) -> str:
    return " · ".join(["step"] * page.spans_steps + ["rank"] * by_rank + ["row"])


def _place(page: TablePage, row: TableRow, by_rank: bool) -> str:
    parts = [row.step] * page.spans_steps + [row.rank] * by_rank + [row.number]
    return " · ".join("none" if part is None else f"{part:,}" for part in parts)


def _cell(value: Any, source: Source, limit: int) -> Markup:
    if value is None:
        return Markup()
    if isinstance(value, float) and limit == _IN_A_CELL:
        return tag("span", f"{value:.6g}", title=repr(value))
    if _is_media(value):
        return player(value["_type"], value, source)
    if isinstance(value, list) and 0 < len(value) <= _MAX_ITEMS:
        if all(map(_is_media, value)):
            return tag("div.images", [_cell(item, source, limit) for item in value])
        if all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value):
            return tag("div.text", [_message(item, limit) for item in value])
    text = _text(value, limit)
    return tag("div.text" if len(text) > _WIDE or "\n" in text else "span", text)


def _is_media(value: Any) -> bool:
    return isinstance(value, dict) and value.get("_type") in PLAYED and "file" in value


def _message(message: dict[str, Any], limit: int) -> Markup:
    """Of a chat."""
    rest = {key: value for key, value in message.items() if key not in ("role", "content")}
    role, content = tag("b", _text(message["role"], _WIDE)), _text(message["content"], limit)
    return tag("div.message", role, tag("div", content), bool(rest) and _text(rest, limit))


def _text(value: Any, limit: int) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return (
        text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"
    )
