"""A hang: who waits for whom, each rank's last collectives, and where each stands."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.render.figures import style
from tracker.render.figures.markup import folded, join, section, table, tag, value_text

_MOST_PARTIES = 10
_MOST_COLUMNS = 6
_MOST_ENTRIES = 8

Evidence = dict[str, Any]


@dataclass(frozen=True)
class _Party:
    ranks: frozenset[int]
    doing: str
    site: str | None = None
    on: frozenset[int] = frozenset()


def stalls(findings: Sequence[Finding]) -> list[Finding]:
    """The findings that have something for this view."""
    return [f for f in findings if any(map(f.evidence.get, ("waits", "stacks", "recent", "calls")))]


def _ranks(ranks: Any) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {phrases.spans(ranks, 3)}"


def _short(site: str | None) -> str:
    return (site or "").rsplit("/", 1)[-1]


def _own_line(finding: Finding, ranks: frozenset[int]) -> str | None:
    """The innermost line of the user's code on which these ranks all stand."""
    for stack in finding.evidence.get("stacks", ()):
        if ranks <= set(stack["ranks"]):
            own = [frame for frame in stack["frames"] if frame.get("own")]
            return f"{own[-1]['file']}:{own[-1]['line']}" if own else None
    return None


def _parties(finding: Finding) -> list[_Party]:
    """Those at fault first. Many waits in one call of one line are one party."""
    at_fault = frozenset(finding.ranks)
    waits = finding.evidence["waits"]
    merged: dict[object, list[Evidence]] = defaultdict(list)
    for index, wait in enumerate(waits):
        blamed = (at_fault.isdisjoint(wait["waiting"]), at_fault.isdisjoint(wait["absent"]))
        alike = (wait["op"], wait.get("site"), blamed)
        merged[alike if len(waits) > _MOST_PARTIES - 2 else index].append(wait)
    parties = [
        _Party(
            frozenset(rank for wait in same for rank in wait["waiting"]),
            f"in {same[0]['op']}",
            same[0].get("site"),
            frozenset(rank for wait in same for rank in wait["absent"]),
        )
        for same in merged.values()
    ]
    absent = at_fault.union(*(p.on for p in parties)).difference(*(p.ranks for p in parties))
    rest: Evidence = {"ranks": absent, "reason": "in no collective"}
    for told in (*finding.evidence.get("reasons", ()), rest):
        if ranks := absent.intersection(told["ranks"]):
            parties.append(_Party(ranks, told["reason"], _own_line(finding, ranks)))
            absent -= ranks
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
        lines = [
            f"<b>{_ranks(party.ranks)}</b>",
            *map(style.plain, textwrap.wrap(party.doing, 48, max_lines=2)),
        ]
        lines += [style.plain(_short(party.site), 44)] if party.site else []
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
    evidence = finding.evidence
    calls = [{"ranks": call["ranks"], "calls": [call]} for call in evidence.get("calls", ())]
    return join(
        [
            _side_by_side("Stacks", finding, evidence.get("stacks", ()), _stack),
            _side_by_side("The calls that differ", finding, calls, _calls),
            _side_by_side("Last collectives", finding, evidence.get("recent", ()), _calls),
        ]
    )


def _side_by_side(
    title: str,
    finding: Finding,
    groups: Sequence[Evidence],
    body: Callable[[Finding, Evidence], Markup],
) -> Markup | None:
    """A column for each group of ranks, those at fault first."""
    columns = []
    for group in sorted(groups, key=lambda group: set(group["ranks"]).isdisjoint(finding.ranks)):
        blamed = not set(group["ranks"]).isdisjoint(finding.ranks)
        head = tag(
            "div.head",
            tag("b", _ranks(group["ranks"])),
            blamed and tag("span.pill.error", "at fault"),
        )
        columns.append(tag("div.blamed" if blamed else "div", head, body(finding, group)))
    rest = columns[_MOST_COLUMNS:]
    more = bool(rest) and folded(f"{len(rest):,} more", tag("div.columns", rest))
    return section(title, tag("div.columns", columns[:_MOST_COLUMNS]), more) if columns else None


def _calls(finding: Finding, group: Evidence) -> Markup:
    waits = [w for w in finding.evidence.get("waits", ()) if group["ranks"][0] in w["waiting"]]

    def issued(wait: Evidence) -> Evidence:
        """A wait can stand for several groups, so its group and number may be another's."""
        calls = reversed(group["calls"])
        return next(
            (c for c in calls if all(c.get(k) == wait.get(k) for k in ("op", "step", "site"))), wait
        )

    # What a rank waits in comes last, even if it issued other calls afterwards.
    awaited = [issued(wait) for wait in waits]
    done = [call for call in group["calls"] if call not in awaited]

    def row(call: Evidence) -> list[object]:
        pending = call in awaited
        peer = f" with rank {call['peer']}" if call.get("peer") is not None else ""
        number = f"group {call.get('group')}, number {call.get('seq')}"
        return [
            call.get("step"),
            [
                tag("span", call["op"], peer, title=number),
                " ",
                pending and tag("span.pill.warning", "waiting"),
            ],
            " ".join(value_text(call.get(key)) for key in ("dtype", "shape")),
            tag("code", _short(call.get("site")), title=call.get("site")),
        ]

    return table(
        ("step", "collective", "tensor", "called at"), map(row, (done + awaited)[-_MOST_ENTRIES:])
    )


def _stack(finding: Finding, group: Evidence) -> Markup:
    """The user's frames stand out. Between them, libraries' frames are folded away."""
    parts: list[Markup] = []
    for own, stretch in groupby(group["frames"], lambda frame: bool(frame.get("own"))):
        frames = list(stretch)
        shown = [
            tag(
                "div.frame",
                tag(
                    "span.muted",
                    f"{_short(frame['file'])}:{frame['line']} in {frame['function']}",
                    title=frame["file"],
                ),
                tag("b" if own else "span", frame.get("code")),
            )
            for frame in frames
        ]
        inner = f"{phrases.count(len(frames), 'library frame')}, down to {frames[-1]['function']}"
        parts += shown if own else [folded(inner, shown)]
    return tag("div.stack", parts)
