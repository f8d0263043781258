"""A hang: who waits for whom, each rank's last collectives, and where each stands."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup

from tracker import phrases
from tracker.figures import style
from tracker.figures.markup import folded, join, section, table, tag
from tracker.findings import Finding

_MOST_PARTIES = 10
_MOST_COLUMNS = 6
_MOST_ENTRIES = 12


@dataclass(frozen=True)
class _Party:
    ranks: frozenset[int]
    doing: str
    site: str = ""
    on: frozenset[int] = frozenset()


def stalls(findings: Sequence[Finding]) -> list[Finding]:
    """The findings that have something for this view."""
    return [f for f in findings if any(map(f.evidence.get, ("waits", "stacks", "recent")))]


def _ranks(ranks: Any) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {phrases.spans(ranks, 3)}"


def _parties(finding: Finding) -> list[_Party]:
    """Those at fault first. Waits in one call of one line are one party, whatever their group."""
    at_fault = frozenset(finding.ranks)
    waits = finding.evidence.get("waits", ())
    merged: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for index, wait in enumerate(waits):
        on = set(wait.get("on") or ())
        alike = (
            wait["op"],
            wait.get("site"),
            at_fault.isdisjoint(wait["ranks"]),
            at_fault.isdisjoint(on),
        )
        merged[alike if len(waits) > _MOST_PARTIES - 2 else index].append(wait)
    parties = [
        _Party(
            frozenset(rank for wait in same for rank in wait["ranks"]),
            f"in {same[0]['op']}",
            same[0].get("site") or "",
            frozenset(rank for wait in same for rank in wait.get("on") or ()),
        )
        for same in merged.values()
    ]
    absent = at_fault.union(*(p.on for p in parties)).difference(*(p.ranks for p in parties))
    if absent:
        parties.insert(0, _Party(absent, "in no collective"))
    return sorted(parties, key=lambda party: party.ranks.isdisjoint(at_fault))[:_MOST_PARTIES]


def waits_figure(finding: Finding) -> go.Figure | None:
    """An arrow runs from those who wait to those whom they wait for."""
    if not finding.evidence.get("waits"):
        return None
    parties = _parties(finding)
    hidden = {"visible": False, "fixedrange": True}
    flat = len(parties) <= 2
    figure = style.blank(
        height=190 if flat else 420,
        xaxis=hidden | {"range": [-1.9, 1.9]},
        yaxis=hidden | {"range": [-1.5, 0.6] if flat else [-1.7, 1.7]},
        margin={"t": 8},
        showlegend=True,
    )
    turns = [2 * math.pi * index / len(parties) for index in range(len(parties))]
    places = [(math.cos(turn), round(math.sin(turn), 9)) for turn in turns]
    for party, (x, y) in zip(parties, places, strict=True):
        for other, (to_x, to_y) in zip(parties, places, strict=True):
            if other is not party and party.on & other.ranks:
                # Shifted to one side, so that the two arrows of a deadlock stay apart.
                shift = math.copysign(7, to_x - x) if other.on & party.ranks else 0
                figure.add_annotation(
                    {"x": to_x, "y": to_y, "ax": x, "ay": y, "axref": "x", "ayref": "y"},
                    arrowhead=2,
                    arrowwidth=2,
                    arrowcolor=style.GREY,
                    standoff=24,
                    startstandoff=24,
                    yshift=shift,
                    text="",
                )
        lines = [f"<b>{_ranks(party.ranks)}</b>", style.plain(party.doing)]
        lines += [style.plain(party.site.rsplit("/", 1)[-1], 44)] if party.site else []
        above = y > 0.1
        figure.add_annotation(
            x=x,
            y=y,
            text="<br>".join(lines),
            showarrow=False,
            font_size=13,
            yanchor="bottom" if above else "top",
            yshift=22 if above else -22,
        )
    roles = (("at fault", style.RED, "diamond", False), ("waiting", style.BLUE, "circle", True))
    for name, colour, symbol, innocent in roles:
        own = [i for i, p in enumerate(parties) if p.ranks.isdisjoint(finding.ranks) == innocent]
        figure.add_scatter(
            x=[places[index][0] for index in own],
            y=[places[index][1] for index in own],
            name=name,
            mode="markers",
            marker={"size": 30, "color": colour, "symbol": symbol},
            hoverinfo="skip",
        )
    return figure


def evidence_panel(finding: Finding) -> Markup:
    return join(
        [section("Last collectives", _collectives(finding)), section("Stacks", _stacks(finding))]
    )


def _collectives(finding: Finding) -> Markup:
    """Side by side, oldest first; ranks with the same history share a column."""
    histories: dict[tuple[tuple[Any, ...], ...], list[int]] = defaultdict(list)
    for rank, entries in finding.evidence.get("recent", {}).items():
        fields = ("op", "step", "group", "seq", "site", "done")
        history = tuple(tuple(map(entry.get, fields)) for entry in entries[-_MOST_ENTRIES:])
        histories[history].append(int(rank))
    if not histories:
        return tag("p.muted", "No collective was recorded.")
    ordered = sorted(histories.items(), key=lambda item: set(item[1]).isdisjoint(finding.ranks))
    columns = [
        tag(
            "div",
            _who(ranks, finding),
            table(("step", "collective", "called at"), [_entry(*e) for e in history]),
        )
        for history, ranks in ordered[:_MOST_COLUMNS]
    ]
    rest = [rank for _, ranks in ordered[_MOST_COLUMNS:] for rank in ranks]
    return join(
        [tag("div.columns", columns), bool(rest) and tag("p.muted", f"Not shown: {_ranks(rest)}.")]
    )


def _entry(op: str, step: Any, group: Any, seq: Any, site: str | None, done: Any) -> list[object]:
    name = tag("span", op, title=f"group {group}, number {seq}")
    waiting = done is False and tag("span.pill.warning", "waiting")
    return [step, [name, " ", waiting], tag("code", (site or "").rsplit("/", 1)[-1], title=site)]


def _who(ranks: Sequence[int], finding: Finding) -> Markup:
    at_fault = not set(ranks).isdisjoint(finding.ranks) and tag("span.pill.error", "at fault")
    return tag("div.head", tag("b", _ranks(ranks)), at_fault)


def _stacks(finding: Finding) -> Markup:
    stacks = sorted(
        finding.evidence.get("stacks", ()), key=lambda s: set(s["ranks"]).isdisjoint(finding.ranks)
    )
    if not stacks:
        return tag("p.muted", "No stack was recorded.")
    cards = [
        tag(
            "div.stack",
            _who(stack["ranks"], finding),
            tag("pre", [_frame(f) for f in stack["frames"]]),
        )
        for stack in stacks
    ]
    rest = cards[_MOST_COLUMNS:]
    return join(
        [cards[:_MOST_COLUMNS], bool(rest) and folded(phrases.count(len(rest), "more stack"), rest)]
    )


def _frame(frame: str) -> Markup:
    library = "-packages/" in frame or "/lib/python" in frame
    return tag("span.muted" if library else "b", frame, "\n")
