"""The Media page: what runs logged besides numbers, by step and rank, and their files."""

import bisect
import functools
import re
from collections.abc import Sequence

import streamlit as st

from tracker.dashboard import components, downloads, live, media_tables, selection, url, widgets
from tracker.dashboard.media_tables import here, pager
from tracker.render.figures.logged_figure import Undrawable, logged_figure
from tracker.render.figures.markup import muted, swatch, tag
from tracker.render.figures.media import files_panel, histogram_figure, histogram_map, media_panel
from tracker.store import RunRow, Store
from tracker.store.logged_media import (
    Keys,
    Media,
    Selection,
    media_at,
    media_keys,
    media_over,
    media_steps,
)
from tracker.store.saved_files import SavedFile, media_path, saved_files

_KINDS = {
    "table": "Tables",
    "image": "Images",
    "figure": "Figures",
    "audio": "Audio",
    "video": "Video",
    "text": "Text",
    "histogram": "Histograms",
    "file": "Files",
}
_OF_A_TABLE = ("sort", "order", "offset", "row")  # URL parameters
_MAX_RUNS, _PANELS, _HISTOGRAMS, _FILES = 12, 6, 4, 200  # on a page
_MAX_ITEMS = {"figure": 8, "histogram": 16, "audio": 32, "video": 32}  # in a panel; otherwise 128
_LISTED_STEPS, _TICKS, _MAPPED_STEPS = 20_000, 40, 150
_EXAMPLE = """table = tracker.Table(columns=["prompt", "completion"], data=rows)
tracker.log({"completions": table, "sample": tracker.Image(pixels)})
tracker.save("config.yaml")"""


def _kind(names: dict[str, list[str]]) -> str:
    """The one that the URL asks for, or else the one that has its key."""
    having = (kind for kind in names if url.text("media") in names[kind])
    kind = url.text("kind") if url.text("kind") in names else next(having, next(iter(names)))
    dropped = dict.fromkeys(("media", "q", "every", *_OF_A_TABLE))
    links = [
        tag(
            "a",
            f"{_KINDS[one]} ",
            tag("small", f"{len(own):,}"),
            href=here(kind=one, **dropped),
            aria_current=one == kind and "true",
        )
        for one, own in names.items()
    ]
    components.panel("kinds", tag("nav.kinds", links, aria_label="Kinds of media"))
    return kind


def _by_number(name: str) -> list[str]:
    """`layers.2` comes before `layers.10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def _spread(steps: Sequence[int], most: int) -> list[int]:
    """Evenly, with the first and the last."""
    places = {index * (len(steps) - 1) // (most - 1) for index in range(most)}
    return list(steps) if len(steps) <= most else [steps[place] for place in sorted(places)]


def _step(steps: Sequence[int]) -> int:
    """The chosen step stays when the key changes, though this key may have nothing there."""
    offered = sorted({*_spread(steps, _LISTED_STEPS), *url.integers("at")}, reverse=True)
    options = {"": "latest"} | {str(step): str(step) for step in offered}
    return int(widgets.choice("Step", "at", options, resets=("offset",), width=130) or steps[-1])


def _step_links(steps: Sequence[int], wanted: int) -> None:
    def link(step: int) -> str:
        return here(at=str(step), offset=None)

    place, ticks = bisect.bisect(steps, wanted) - 1, _spread(steps, _TICKS)
    current = ticks[max(bisect.bisect(ticks, wanted) - 1, 0)]
    marks = [
        tag("a", href=link(step), title=f"Step {step:,}", aria_current=step == current and "true")
        for step in ticks
    ]
    earlier = tag("a", "← Earlier", href=place > 0 and link(steps[place - 1]))
    later = tag("a", "Later →", href=place + 1 < len(steps) and link(steps[place + 1]))
    components.panel("steps", tag("div.pager.steps", earlier, tag("div.ticks", marks), later))


def _page_of(names: list[str], size: int, noun: str) -> list[str]:
    """Of those that hold the search's text."""
    found = [name for name in names if url.text("q").lower() in name.lower()]
    offset = min(url.integer("offset") or 0, max(len(found) - 1, 0) // size * size)
    shown = found[offset : offset + size]
    if len(found) > size:
        count = tag(
            "span.muted", f"{noun} {offset + 1:,}-{offset + len(shown):,} of {len(found):,}"
        )
        components.panel(
            "pages", tag("div.pager", count, pager("offset", offset, size, len(found)))
        )
    return shown


def _heading(run: RunRow, name: str, *parts: object) -> None:
    title = tag("p", swatch(live.colour(run.id)), tag("b", run.name), tag("span.muted", *parts))
    components.panel(f"heading {run.id} {name}", title)


def _media(
    store: Store, runs: Sequence[RunRow], keys: dict[str, Keys], kind: str, names: list[str]
) -> None:
    own = {run.id: keys[run.id].get(kind, {}) for run in runs}
    controls, is_table = st.container(horizontal=True, vertical_alignment="bottom"), kind == "table"
    above = st.container(gap=None)
    with controls:
        everything = {} if is_table or len(names) == 1 else {"": "All"}
        options = everything | {name: name for name in names}
        key = widgets.choice("Key", "media", options, resets=_OF_A_TABLE, width=260)
        size = max((_HISTOGRAMS if kind == "histogram" else _PANELS) // len(runs), 1)
        with above:
            shown = [key] if key or not everything else _page_of(names, size, "Keys")
        world_size = max(run.world_size for run in runs)
        ranks = (
            widgets.ranks(range(world_size), placeholder="All", width=170) if world_size > 1 else []
        )
        panels = {
            (name, run.id): (run, Selection(run.id, kind, own[run.id][name], ranks))
            for name in shown
            for run in [run for run in runs if name in own[run.id]][:_MAX_RUNS]
        }
        logged = {place: media_steps(store, chosen) for place, (_, chosen) in panels.items()}
        steps = sorted({step for found in logged.values() for step in found})
        wanted = _step(steps) if steps else 0
        if is_table or (everything and not key):
            widgets.search(
                "Search the rows" if is_table else "Search the keys", "q", _OF_A_TABLE[2:]
            )
        every_step = is_table and widgets.switch("All steps", "every", _OF_A_TABLE[2:])
    with above:
        if len(steps) > 1 and not every_step:
            _step_links(steps, wanted)
        for name in shown:
            having = sum(name in stored for stored in own.values())
            components.notes(
                f"runs {name}",
                having < len(runs) and f"{having:,} of the {len(runs):,} runs logged this key. ",
                having > _MAX_RUNS and f"The first {_MAX_RUNS} of {having:,} runs are shown.",
            )
    if not shown:
        components.placeholder("No key matches", "Clear the search.")
    for place in components.grid(list(panels), 2 if is_table or len(runs) in (1, 2, 4) else 3):
        (name, _), (run, chosen), found = place, panels[place], logged[place]
        if not (reached := found if every_step else found[: bisect.bisect(found, wanted)]):
            _heading(run, name, f" · {name}: nothing was logged by step {wanted:,}")
            continue
        step = None if every_step else reached[-1]
        _heading(run, name, f" · {name} · ", "all steps" if step is None else f"step {step:,}")
        if is_table:
            media_tables.draw(store, run, name, step, ranks)
        else:
            _items(store, run, name, chosen, found, reached[-1])


def _items(
    store: Store, run: RunRow, name: str, chosen: Selection, steps: Sequence[int], step: int
) -> None:
    items, total = media_at(store, chosen, step, _MAX_ITEMS.get(chosen.kind, 128))
    labelled = [(_label(run, name, item), item) for item in items]
    where, colour = f"{run.id} {name}", live.colour(run.id)
    if chosen.kind == "histogram":
        components.chart("", histogram_figure(labelled, colour), name=f"histogram {where}")
        over = media_over(store, chosen, _spread(steps, _MAPPED_STEPS))
        if figure := histogram_map(over, colour):
            figure.update_xaxes(
                title_text=f"step, on rank {over[0].rank}" if run.world_size > 1 else "step"
            )
            components.chart("", figure, name=f"histograms {where}")
    elif chosen.kind == "figure":
        for index, (label, item) in enumerate(labelled):
            _figure(store, run, f"figure {index} {where}", label, item)
    else:
        source = functools.partial(downloads.media_link, run.id)
        components.panel(f"media {where}", media_panel(labelled, source))
    cut = f"The first {len(items):,} of {total:,} are shown."
    components.notes(f"cut {where}", total > len(items) and cut)


def _label(run: RunRow, name: str, item: Media) -> str:
    by_rank = item.rank is not None and run.world_size > 1
    parts = (by_rank and f"rank {item.rank}", item.key != name and item.key)
    return ", ".join(part for part in parts if part)


def _figure(store: Store, run: RunRow, name: str, label: str, item: Media) -> None:
    path = media_path(store.data.run(run.id).path, item.data.get("file"))
    try:
        if path is None:
            raise Undrawable("The figure's file is missing.")
        figure, note = logged_figure(path)
        components.chart(label, figure, name=name)
    except Undrawable as why:
        note = str(why)
    components.notes(name, note)


def _files(runs: Sequence[RunRow], files: dict[str, list[SavedFile]], names: list[str]) -> None:
    widgets.search("Search the files", "q", ("offset",))
    shown = set(_page_of(names, _FILES, "Files"))
    for run in components.grid(runs):
        _heading(run, "files")
        own = [file for file in files[run.id] if file.name in shown]
        listed = files_panel(own, functools.partial(downloads.file_link, run.id))
        components.panel(f"files {run.id}", listed if own else muted("No such files."))


def _page(store: Store, runs: Sequence[RunRow]) -> None:
    keys = {run.id: media_keys(store, run.id) for run in runs}
    files = {run.id: saved_files(store, run.id) for run in runs}
    found = {kind: {name for own in keys.values() for name in own.get(kind, ())} for kind in _KINDS}
    found["file"] = {file.name for own in files.values() for file in own}
    names = {kind: sorted(own, key=_by_number) for kind, own in found.items() if own}
    if not names:
        text = "Tables, images, sound, video, figures, text, histograms and files appear here."
        components.placeholder("No media was logged", text, _EXAMPLE)
    elif (kind := _kind(names)) == "file":
        _files(runs, files, names[kind])
    else:
        _media(store, runs, keys, kind, names[kind])


rows = selection.chosen()
everyone = live.feed().runs()
widgets.choices("Runs", "run", selection.labels(everyone), [everyone[0].id], **widgets.NO_LABEL)
if rows:
    _page(live.feed().store, rows)
else:
    components.placeholder("No run is chosen", "Choose one or more above.")
live.watch(everyone, growing=any(row.ended_at is None for row in rows))
