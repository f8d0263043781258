"""Builds HTML. Whatever is not `Markup` already is escaped, so recorded text stays text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup, escape

from tracker.analysis import phrases

_CODE = re.compile(r"`([^`\n]+)`")


def _html(children: Iterable[object]) -> str:
    """As plain strings, since each operation on `Markup` escapes its arguments again."""
    parts: list[str] = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(child)
        elif isinstance(child, list | Iterator):
            parts.append(_html(child))
        elif child is not None and child is not False:
            parts.append(escape(phrases.printable(str(child))))
    return "".join(parts)


def join(*children: object) -> Markup:
    """Children in a row. None and False are left out, and lists and iterators are flattened."""
    return Markup(_html(children))


def tag(selector: str, *children: object, **attributes: object) -> Markup:
    """`tag("p.note", "text", title="...")`. `_` in an attribute's name stands for `-`."""
    name, *classes = selector.split(".")
    given = {"class": " ".join(classes) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{escape(phrases.printable(str(value)))}"'
        for key, value in given.items()
        if value is not None and value is not False
    )
    if name in ("input", "img"):
        return Markup(f"<{name}{written}>")
    return Markup(f"<{name}{written}>{_html(children)}</{name}>")


def prose(text: object) -> Markup:
    """One of tracker's own sentences, with what stands between backticks set as code."""
    if not isinstance(text, str) or isinstance(text, Markup):
        return join(text)
    parts = _CODE.split(text)
    return join(tag("code", part) if index % 2 else part for index, part in enumerate(parts))


def page_url(page: str, **params: object) -> str:
    """A page of the dashboard, relative to any other."""
    given = {name: value for name, value in params.items() if value is not None}
    return f"./{page}?{urlencode(given, doseq=True)}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]], style: str = "") -> Markup:
    head = tag("thead", tag("tr", [tag("th", cell) for cell in header])) if header else None
    body = tag("tbody", [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return tag(f"div.scroll{style}", tag("table", head, body))


def muted(*texts: object) -> Markup | None:
    """A paragraph of remarks, such as what a view leaves out. None if there is no remark."""
    return tag("p.muted", map(prose, texts)) if any(texts) else None


def swatch(colour: str) -> Markup:
    """The dot of a run's colour, which stands before its name."""
    return tag("span.swatch", style=f"background: {colour}")


def section(title: object, *children: object) -> Markup:
    return tag("section", tag("h3", title), *children)


def folded(title: object, *children: object, is_open: bool = False) -> Markup:
    return tag("details", tag("summary", title), *children, open=is_open and "")


def value_text(value: Any) -> str:
    """A value from a config, a summary or a query."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.5g}".replace("nan", "NaN")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def time_text(when: float | datetime | None) -> str:
    if when is None:
        return ""
    time = when if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)
    return f"{time:%Y-%m-%d %H:%M}"
