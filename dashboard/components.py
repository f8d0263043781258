"""What pages are made of: HTML panels and charts.

`st.plotly_chart` starts afresh whenever its data changes and reports no zoom, so a live chart
would flicker and could not load detail. These components update in place.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any, TypeVar

import plotly.graph_objects as go
import streamlit as st

from tracker.dashboard import chart_files, plotly_js, url
from tracker.render.figures import chart_data, style, tabular, unchecked
from tracker.render.figures.markup import join, muted, prose, tag

Item = TypeVar("Item")

_SHARED = "navigate", "load_plotly", "markup"
_SCRIPTS = {"panel": (*_SHARED, "panel"), "chart": (*_SHARED, "parallel", "chart")}


@functools.cache
def asset(name: str) -> str:
    return resources.files("tracker.dashboard").joinpath("assets", name).read_text(encoding="utf-8")


def _key(kind: str, name: str) -> str:
    """Names may hold recorded text, and an element's key may not hold every character."""
    return f"{kind}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}"


def _mount(kind: str, name: str, data: dict[str, Any]) -> None:
    script = "".join(asset(f"{part}.js") for part in _SCRIPTS[kind])
    mount = st.components.v2.component(kind, js=script, isolate_styles=False)
    mount(key=_key(kind, name), data=data)


def panel(name: str, *content: object, loads_plotly: bool = False) -> None:
    """`name` tells the panels of a page apart."""
    _mount("panel", name, {"html": str(join(*content)), "library": loads_plotly and plotly_js.URL})


def notes(name: str, *lines: object) -> None:
    """tracker's own remarks, such as what a view leaves out."""
    if any(lines):
        panel(f"notes {name}", *map(muted, lines))


def caption(title: str, note: str = "") -> None:
    panel(f"caption {title}", tag("h3", title), muted(note))


def placeholder(title: str, text: str, example: str = "") -> None:
    """Stands where a page has nothing to show: what is missing, and how to record it."""
    parts = tag("div.title", prose(title)), tag("p", prose(text)), example and tag("pre", example)
    panel(f"placeholder {title}", tag("div.empty", *parts))


def chart(
    title: str,
    figure: go.Figure,
    name: str = "",
    zoom: bool = False,
    click: str | None = None,
    wide: bool = False,
    beside: object = None,
    remarks: Sequence[str] = (),
) -> None:
    """With `zoom`, the x range goes into the URL. A click opens `click` at that step.

    On a phone, a `wide` chart scrolls sideways in its frame. The card is one element,
    since the browser spends some milliseconds on each of Streamlit's.
    """
    name = name or title
    csv = chart_files.link(_key("chart", name), figure)
    data = {
        "figure": unchecked.as_json(figure),
        "height": figure.layout.height,
        "config": style.CONFIG,
        "hidden": url.texts("hide"),
        "title": style.plain(title, 100),
        "file": chart_data.file_stem(title),
        "library": plotly_js.URL,
        "isSweep": tabular.is_sweep(figure),
        "heading": str(join(tag("h3", title), beside)) if title else "",
        "remarks": str(join(*map(muted, remarks))),
        "csv": {"href": csv, "download": chart_data.csv_name(title, figure)},
    }
    _mount("chart", name, data | {"zoom": zoom, "click": click, "wide": wide})


def grid(items: Sequence[Item], columns: int = 2) -> Iterator[Item]:
    """Yields each item while its cell is the place where elements go."""
    for start in range(0, len(items), columns):
        cells = st.columns(min(columns, len(items)), gap="small")
        for cell, item in zip(cells, items[start : start + columns], strict=False):
            with cell:
                yield item
