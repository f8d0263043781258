"""Logged images, texts and histograms."""

import base64
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import plotly.graph_objects as go
from markupsafe import Markup

from tracker.render.figures import style
from tracker.render.figures.markup import join, tag
from tracker.store import RunRow
from tracker.store.script_output import Media


def media_panel(run: RunRow, folder: Path, key: str, items: Sequence[Media], total: int) -> Markup:
    """The images and texts among `items`, which are the first of `total`."""
    title = f"{run.name}, step {items[0].step:,}" if items else f"{run.name}: none logged"
    if total > len(items):
        title += f". The first {len(items):,} of {total:,} are shown."
    images, texts = [], []
    for item in items:
        label = _label(run, key, item)
        if item.kind == "image":
            images.append(_image(item, label, folder))
        elif item.kind == "text":
            texts.append([label and tag("small", label), tag("pre", item.data["text"])])
    return join(tag("p.muted", title), tag("div.images", images), texts)


def histogram_figure(run: RunRow, key: str, items: Sequence[Media]) -> go.Figure | None:
    histograms = [(_label(run, key, item), item.data) for item in items if item.kind == "histogram"]
    if not histograms:
        return None
    figure = style.blank(barmode="overlay", showlegend=any(label for label, _ in histograms))
    for index, (label, data) in enumerate(histograms):
        bounds = np.array(data["edges"], float)
        figure.add_bar(
            x=((bounds[1:] + bounds[:-1]) / 2).tolist(),
            y=np.array(data["counts"], float).tolist(),
            width=np.diff(bounds).tolist(),
            name=style.plain(label),
            marker_color=style.line_style(index)[0],
            opacity=0.55 if len(histograms) > 1 else 1,
        )
    return figure


def _label(run: RunRow, key: str, item: Media) -> str:
    by_rank = item.rank is not None and run.world_size > 1
    parts = (by_rank and f"rank {item.rank}", item.key != key and item.key)
    return ", ".join(part for part in parts if part)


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
