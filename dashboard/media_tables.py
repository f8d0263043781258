"""A logged table on the Media page: its search, order, pages and download."""

import functools
from collections.abc import Sequence

from markupsafe import Markup

from tracker.dashboard import components, downloads, url
from tracker.render.figures.logged_table import row_panel, table_panel
from tracker.render.figures.markup import muted, tag
from tracker.store import RunRow, Store
from tracker.store.logged_tables import TablePage, TableQuery, table_page

_ROWS = 50
here = functools.partial(url.here, "media")


def pager(name: str, offset: int, size: int, total: int) -> list[Markup]:
    """Links to the pages before and after, if there is more than one."""
    before = here(**{name: str(max(offset - size, 0))}) if offset else None
    after = here(**{name: str(offset + size)}) if offset + size < total else None
    links = [tag("a", "← Previous", href=before), tag("a", "Next →", href=after)]
    return links if total > size else []


def draw(store: Store, run: RunRow, key: str, step: int | None, ranks: Sequence[int]) -> None:
    order = url.text("order")
    sort = url.text("sort") if order else None
    query = TableQuery(run.id, key, step, ranks, url.text("q"), sort, order == "desc")
    row, source = url.integer("row"), functools.partial(downloads.media_link, run.id)
    offset, limit = (url.integer("offset") or 0, _ROWS) if row is None else (row, 1)
    page, by_rank = table_page(store, query, offset, limit), run.world_size > 1
    if not page.rows:
        text = "No row holds that text." if query.containing else "The table has no rows."
        components.panel(f"table {run.id}", muted(text))
    elif row is None:
        links = _links(page, "offset", limit, query)
        rows = table_panel(page, query, by_rank, source, here)
        components.panel(f"table {run.id}", links, rows, len(page.rows) > 10 and links)
    else:
        links = _links(page, "row", limit, query)
        components.panel(f"table {run.id}", links, row_panel(page, by_rank, source))


def _links(page: TablePage, name: str, size: int, query: TableQuery) -> Markup:
    first, last = page.offset + 1, page.offset + len(page.rows)
    shown = f"Row {first:,}" if first == last else f"Rows {first:,}-{last:,}"
    back = here(row=None, offset=page.offset // _ROWS * _ROWS or None)
    return tag(
        "div.pager",
        tag("span.muted", f"{shown} of {page.total:,}"),
        pager(name, page.offset, size, page.total),
        name == "row" and tag("a", "Back to the table", href=back),
        tag("a", "Download CSV", href=downloads.table_link(query), download=""),
    )
