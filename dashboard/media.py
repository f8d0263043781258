"""Logged images, texts and histograms, for one key and step at a time."""

import base64
from collections.abc import Sequence
from pathlib import Path

import streamlit as st
from markupsafe import Markup

from tracker.dashboard import controls, elements, live
from tracker.figures.curves import histogram_figure
from tracker.figures.markup import join, tag
from tracker.store import RunRow, Store
from tracker.store.series_records import Media, media_at, media_steps

_MOST_RUNS = 6


def show(store: Store, runs: Sequence[RunRow]) -> None:
    runs = runs[:_MOST_RUNS]
    logged = {run.id: media_steps(store, run.id) for run in runs}
    keys = {key: key for own in logged.values() for key in own}
    if not keys:
        return
    elements.caption("Images, text and histograms")
    with st.container(horizontal=True):
        key = controls.choice("Key", "media", keys, resets=("at",), width=300)
        steps = sorted({step for own in logged.values() for step in own.get(key, ())})
        options = {"": "latest"} | {str(step): f"{step:,}" for step in reversed(steps)}
        wanted = int(controls.choice("Step", "at", options, width=170) or steps[-1])
    for run in elements.grid(runs, 3):
        reached = [step for step in logged[run.id].get(key, ()) if step <= wanted]
        items = media_at(store, run.id, key, reached[-1]) if reached else []
        title = f"{run.name}, step {reached[-1]:,}" if reached else f"{run.name}: none logged"
        folder = live.feed().data.run(run.id).path
        elements.panel(f"media {run.id}", tag("p.muted", title), *(_item(i, folder) for i in items))
        if items and items[0].kind == "histogram":
            figure = histogram_figure(items[0].data["edges"], items[0].data["counts"])
            elements.chart(f"histogram {run.id}", figure)


def _item(item: Media, folder: Path) -> Markup | None:
    if item.kind == "text":
        return tag("pre", item.data["text"])
    if item.kind != "image":
        return None
    # A log can come from someone else's archive, so its paths are not followed out of the run.
    path = (folder / item.data["file"]).resolve()
    if not path.is_relative_to(folder.resolve()) or not path.is_file():
        return tag("p.muted", "The image's file is missing.")
    source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    caption = item.data.get("caption")
    return join([tag("img", src=source, alt=caption or item.key), caption and tag("p", caption)])
