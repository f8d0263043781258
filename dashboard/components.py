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

from tracker.dashboard import plotly_js, url
from tracker.render.figures import chart_data, style, unchecked
from tracker.render.figures.markup import join, muted, prose, tag

Item = TypeVar("Item")


@functools.cache
def asset(name: str) -> str:
    return resources.files("tracker.dashboard").joinpath("assets", name).read_text(encoding="utf-8")


def _key(kind: str, name: str) -> str:
    """Names may hold recorded text, and an element's key may not hold every character."""
    return f"{kind}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}"


def _mount(kind: str, name: str, data: dict[str, Any]) -> None:
    key, script = (
        _key(kind, name),
        asset("navigate.js") + asset("load_plotly.js") + asset(f"{kind}.js"),
    )
    st.components.v2.component(kind, js=script, isolate_styles=False)(key=key, data=data)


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

    On a phone, a `wide` chart scrolls sideways in its frame.
    """
    data = {
        "figure": unchecked.as_json(figure),
        "height": figure.layout.height,
        "config": style.CONFIG,
        "hidden": url.texts("hide"),
        "title": style.plain(title, 100),
        "file": chart_data.file_stem(title),
        "library": plotly_js.URL,
        # These start WebGL, which holds the page up for over a second where there is no GPU.
        "whenSeen": any(trace.type == "parcoords" for trace in figure.data),
    }
    with st.container(gap=None, key=_key("card-wide" if wide else "card", name or title)):
        if title:
            panel(f"title {name or title}", tag("div.chart-title", tag("h3", title), beside))
        _mount("chart", name or title, data | {"zoom": zoom, "click": click})
        st.download_button(
            "CSV",
            functools.partial(chart_data.csv_of, figure),
            chart_data.csv_name(title, figure),
            "text/csv",
            key=_key("csv", name or title),
            on_click="ignore",
            type="tertiary",
        )
        notes(f"under {name or title}", *remarks)


def grid(items: Sequence[Item], columns: int = 2) -> Iterator[Item]:
    """Yields each item while its cell is the place where elements go."""
    for start in range(0, len(items), columns):
        cells = st.columns(min(columns, len(items)), gap="small")
        for cell, item in zip(cells, items[start : start + columns], strict=False):
            with cell:
                yield item
