"""Logged images, sound, video, texts and histograms, and saved files."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.render.figures import style
from tracker.render.figures.markup import join, table, tag, time_text
from tracker.store.logged_media import Media
from tracker.store.saved_files import SavedFile

Source = Callable[[object], str | None]  # the URL of a file in a run's `media/`, if it is there

PLAYED = ("image", "audio", "video")
_PICTURES = (".png", ".gif", ".jpg")  # a video may be an animated one
_BANDS = 60


def player(kind: str, data: dict[str, Any], source: Source, label: str = "") -> Markup:
    if (link := source(data.get("file"))) is None:
        return tag("p.muted", "Its file is missing.")
    caption = data.get("caption")
    if link.endswith(_PICTURES):
        shown = tag("img", src=link, alt=caption or kind, loading="lazy")
    else:
        shown = tag(
            "audio" if kind == "audio" else "video", src=link, controls="", preload="metadata"
        )
    notes = tag("figcaption", caption, caption and label and " ", label and tag("small", label))
    return tag(f"figure.{kind}", shown, notes)


def media_panel(labelled: Sequence[tuple[str, Media]], source: Source) -> Markup:
    players = [
        player(it.kind, it.data, source, label) for label, it in labelled if it.kind in PLAYED
    ]
    texts = [
        [label and tag("small", label), tag("pre", item.data.get("text"))]
        for label, item in labelled
        if item.kind == "text"
    ]
    return join(tag("div.images", players), texts)


def histogram_figure(labelled: Sequence[tuple[str, Media]], colour: str) -> go.Figure:
    """One histogram has the run's `colour`."""
    is_alone = len(labelled) == 1
    figure = _blank(barmode="overlay", showlegend=any(label for label, _ in labelled))
    for index, (label, item) in enumerate(labelled):
        edges, counts = _bins(item)
        figure.add_bar(
            x=((edges[1:] + edges[:-1]) / 2).tolist(),
            y=counts.tolist(),
            width=np.diff(edges).tolist(),
            name=style.plain(label),
            marker_color=colour if is_alone else style.line_style(index)[0],
            opacity=1 if is_alone else 0.55,
        )
    return figure


def histogram_map(items: Sequence[Media], colour: str) -> go.Figure | None:
    """Steps across, values up, and the share of each step's values as the shade."""
    histograms = {item.step: bins for item in items if (bins := _bins(item))[1].sum() > 0}
    histograms = {step: bins for step, bins in histograms.items() if np.isfinite(bins[0]).all()}
    if len(histograms) < 2:
        return None
    ends = [end for edges, _ in histograms.values() for end in (edges[0], edges[-1])]
    bands = np.linspace(min(ends), max(ends), _BANDS + 1)
    shares = [
        np.diff(np.interp(bands, edges, np.append(0, counts.cumsum()))) / counts.sum()
        for edges, counts in histograms.values()
    ]
    return _blank(x_title="step").add_heatmap(
        x=list(histograms),
        y=((bands[1:] + bands[:-1]) / 2).tolist(),
        z=np.transpose(shares).round(5).tolist(),
        zmin=0,
        colorscale=[(0, style.faded(colour, 0)), (0.1, style.faded(colour, 0.3)), (1, colour)],
        showscale=False,
        hovertemplate="step %{x}: about %{z:.1%} near %{y:.3g}<extra></extra>",
    )


def _blank(**layout: Any) -> go.Figure:
    """With room for the download buttons, since no title stands above it."""
    return style.blank(240, margin_t=32, **layout)


def _bins(item: Media) -> tuple[Any, Any]:
    """Its edges and counts; none if they do not fit each other."""
    edges, counts = (np.array(item.data.get(name) or (), float) for name in ("edges", "counts"))
    return (edges, counts) if len(edges) == len(counts) + 1 else (np.zeros(1), np.zeros(0))


def files_panel(files: Sequence[SavedFile], link: Callable[[str], str]) -> Markup:
    rows = [
        (
            tag("a", file.name, href=link(file.name), download="") if file.path else file.name,
            phrases.size(file.size),
            time_text(file.time),
            tag("small", file.remark),
        )
        for file in files
    ]
    return table(("File", "Size", "Saved (UTC)", ""), rows, ".wrap")
