"""Logged images, texts and histograms, for one key and step at a time."""

import base64
from collections.abc import Sequence
from pathlib import Path

import streamlit as st
from markupsafe import Markup

from tracker.dashboard import controls, elements, live, location
from tracker.render.figures.curves import histogram_figure
from tracker.render.figures.markup import join, tag
from tracker.store import RunRow, Store
from tracker.store.series_records import Media, media_at, media_steps

_MAX_RUNS = 12
_MAX_ITEMS = 128


def show(store: Store, runs: Sequence[RunRow], ranks: list[int]) -> None:
    logged = {run.id: media_steps(store, run.id) for run in runs}
    keys = {key: key for own in logged.values() for key in own}
    if not keys:
        return
    elements.caption("Images, text and histograms")
    with st.container(horizontal=True):
        key = controls.choice("Key", "media", keys, width=300)
        # The chosen step stays when the key changes, though this key may have none there.
        steps = {step for own in logged.values() for step in own.get(key, ())}
        offered = sorted(steps | set(location.integers("at")), reverse=True)
        options = {"": "latest"} | {str(step): f"{step:,}" for step in offered}
        wanted = int(controls.choice("Step", "at", options, width=170) or max(steps))
    having = [run for run in runs if key in logged[run.id]]
    elements.notes("media", [_left_out(len(runs), len(having))])
    for run in elements.grid(having[:_MAX_RUNS], 3):
        items, total = media_at(store, run.id, key, wanted, ranks, _MAX_ITEMS)
        _of_run(run, key, items, total)


def _left_out(runs: int, having: int) -> str:
    told = [
        having < runs and f"{having:,} of the {runs:,} runs logged this key.",
        having > _MAX_RUNS
        and f"The first {_MAX_RUNS} of {having:,} runs are shown; choose fewer to see the others.",
    ]
    return " ".join(line for line in told if line)


def _of_run(run: RunRow, key: str, items: Sequence[Media], total: int) -> None:
    def label(item: Media) -> str:
        by_rank = item.rank is not None and run.world_size > 1
        parts = (by_rank and f"rank {item.rank}", item.key != key and item.key)
        return ", ".join(part for part in parts if part)

    title = f"{run.name}, step {items[0].step:,}" if items else f"{run.name}: none logged"
    if total > len(items):
        title += f". The first {len(items):,} of {total:,} are shown."
    folder = live.feed().data.run(run.id).path
    images = [_image(item, label(item), folder) for item in items if item.kind == "image"]
    texts = [
        [label(item) and tag("small", label(item)), tag("pre", item.data["text"])]
        for item in items
        if item.kind == "text"
    ]
    elements.panel(f"media {run.id}", tag("p.muted", title), tag("div.images", images), join(texts))
    histograms = [
        (label(item), item.data["edges"], item.data["counts"])
        for item in items
        if item.kind == "histogram"
    ]
    if histograms:
        elements.chart(f"histogram {run.id}", histogram_figure(histograms))


def _image(item: Media, label: str, folder: Path) -> Markup:
    # A log can come from someone else's archive, so its paths are not followed out of the run.
    path = (folder / item.data["file"]).resolve()
    if not path.is_relative_to(folder.resolve()) or not path.is_file():
        return tag("p.muted", "The image's file is missing.")
    source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    caption = item.data.get("caption")
    return tag(
        "figure",
        tag("img", src=source, alt=caption or item.key),
        tag("figcaption", caption and tag("p", caption), label and tag("small", label)),
    )
