"""Sorts charts into sections by the prefix of their keys, and finds them by a search."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tracker.render.figures.overlays import Overlay, Overlays

PAGE = 12
_OPEN_AT_FIRST = 12  # charts
# A dot joins the keys of a nested dict, unless it is a decimal point as in `map@0.5`.
_DOT = re.compile(r"(?<!\d)\.|\.(?!\d)")
_NUMBER = re.compile(r"(\d{1,18})")
_RECORDED, _LOGGED, _HIDDEN = "training", "logged", "hidden"
_TITLES = {_RECORDED: "Training", _LOGGED: "Logged", _HIDDEN: "Hidden by define_metric"}
_ORDER = {_RECORDED: -1, _LOGGED: 1, _HIDDEN: 2}  # prefixes have 0


@dataclass(frozen=True)
class Section:
    name: str  # in the URL; that of a prefix ends in `/`
    charts: list[str]

    @property
    def title(self) -> str:
        return _TITLES.get(self.name) or self.name.removesuffix("/")


def sections(overlays: Overlays, search: str, pinned: Collection[str]) -> list[Section]:
    """Of the charts that match. A word of `search` may have `*` for any text."""
    patterns = [f"*{word}*" for word in search.casefold().replace("[", "[[]").split()]
    found: dict[str, list[str]] = defaultdict(list)
    for name, chart in overlays.charts.items():
        if name in pinned or (overlays.repeats_loss(name) and not patterns):
            continue
        if all(fnmatchcase(chart.title.casefold(), pattern) for pattern in patterns):
            found[_HIDDEN if overlays.is_hidden(name) else _section_of(chart)].append(name)
    return [
        Section(name, found[name] if name == _RECORDED else sorted(found[name], key=_natural))
        for name in sorted(found, key=lambda name: (_ORDER.get(name, 0), _natural(name)))
    ]


def open_at_first(found: Sequence[Section], is_searched: bool) -> list[str]:
    """The first few, so that a page with thousands of keys is drawn as soon as any other."""
    names, charts = [], 0
    for section in found:
        if charts < _OPEN_AT_FIRST and (is_searched or section.name != _HIDDEN):
            names.append(section.name)
            charts += min(len(section.charts), PAGE)
    return names


def page_of(section: Section, pages: Mapping[str, int]) -> range:
    """The positions of the charts that are shown. Pages count from 1."""
    start = min(max(pages.get(section.name, 1) - 1, 0), (len(section.charts) - 1) // PAGE) * PAGE
    return range(start, min(start + PAGE, len(section.charts)))


def _section_of(chart: Overlay) -> str:
    if not chart.is_logged:
        return _RECORDED
    key = chart.title.strip("/.")
    prefix, *rest = key.split("/", 1) if "/" in key else _DOT.split(key, 1)
    return f"{prefix}/" if rest else _LOGGED


def _natural(text: str) -> list[int | str]:
    """`layer2` comes before `layer10`."""
    parts = _NUMBER.split(text.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
