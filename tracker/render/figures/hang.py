"""A hang: who waits for whom, each rank's last collectives, and their stacks."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby, permutations
from typing import NamedTuple

import msgspec
import plotly.graph_objects as go
from markupsafe import Markup

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.render.figures import style
from tracker.render.figures.markup import folded, join, section, table, tag, value_text
from tracker.runners.probe.events import Collective, Frame

MAX_NODES = 10
MAX_COLUMNS = 6
MAX_CALLS = 8


class _Wait(Collective):
    waiting: list[int]
    absent: list[int]


class _DifferingCall(Collective):
    ranks: list[int]


class _Ranks(msgspec.Struct):
    """Ranks with the same reason, stack or last calls."""

    ranks: list[int]
    reason: str = ""
    frames: list[Frame] = []
    calls: list[Collective] = []


class _Evidence(msgspec.Struct):
    waits: list[_Wait] = []
    reasons: list[_Ranks] = []
    stacks: list[_Ranks] = []
    recent: list[_Ranks] = []
    calls: list[_DifferingCall] = []


class _Node(NamedTuple):
    ranks: frozenset[int]
    doing: str
    site: str | None = None
    waits_for: frozenset[int] = frozenset()


def stalls(findings: Sequence[Finding]) -> list[Finding]:
    """The findings that have something for this view."""
    return [f for f in findings if any(map(f.evidence.get, ("waits", "stacks", "recent", "calls")))]


def _short(site: str | None) -> str:
    return (site or "").rsplit("/", 1)[-1]


def _nodes(evidence: _Evidence, at_fault: frozenset[int]) -> list[_Node]:
    """Those at fault first. Many waits in one call of one line are one node."""
    merged: dict[object, list[_Wait]] = defaultdict(list)
    for index, wait in enumerate(evidence.waits):
        blamed = (at_fault.isdisjoint(wait.waiting), at_fault.isdisjoint(wait.absent))
        is_crowded = len(evidence.waits) > MAX_NODES - 2
        merged[(wait.op, wait.site, blamed) if is_crowded else index].append(wait)
    nodes = []
    for same in merged.values():
        waiting = frozenset(rank for wait in same for rank in wait.waiting)
        awaited = frozenset(rank for wait in same for rank in wait.absent)
        nodes.append(_Node(waiting, f"in {same[0].op}", same[0].site, awaited))
    absent = at_fault.union(*(n.waits_for for n in nodes)).difference(*(n.ranks for n in nodes))
    for group in (*evidence.reasons, _Ranks(list(absent), "in no collective")):
        if ranks := absent.intersection(group.ranks):
            frames = next((one.frames for one in evidence.stacks if ranks <= set(one.ranks)), [])
            site = next((f"{one.file}:{one.line}" for one in reversed(frames) if one.own), None)
            nodes.append(_Node(ranks, group.reason, site))
            absent -= ranks
    return sorted(nodes, key=lambda node: node.ranks.isdisjoint(at_fault))[:MAX_NODES]


def waits_figure(finding: Finding) -> go.Figure | None:
    """An arrow runs from those who wait to those whom they wait for."""
    if not finding.evidence.get("waits"):
        return None
    nodes = _nodes(msgspec.convert(finding.evidence, _Evidence), frozenset(finding.ranks))
    hidden = {"visible": False, "fixedrange": True}
    flat = len(nodes) <= 2
    figure = style.blank(
        height=190 if flat else 420,
        xaxis=hidden | {"range": [-1.9, 1.9]},
        yaxis=hidden | {"range": [-1.5, 0.6] if flat else [-1.7, 1.7]},
        margin={"t": 8},
        showlegend=True,
    )
    turns = [2 * math.pi * index / len(nodes) for index in range(len(nodes))]
    xs, ys = [math.cos(turn) for turn in turns], [round(math.sin(turn), 9) for turn in turns]
    placed = list(zip(nodes, xs, ys, strict=True))
    for (node, x, y), (other, to_x, to_y) in permutations(placed, 2):
        if node.waits_for & other.ranks:
            figure.add_annotation(
                {"x": to_x, "y": to_y, "ax": x, "ay": y, "axref": "x", "ayref": "y", "text": ""},
                arrowhead=2,
                arrowwidth=2,
                arrowcolor=style.GREY,
                standoff=24,
                startstandoff=24,
                # To one side, so that the two arrows of a deadlock stay apart.
                yshift=math.copysign(7, to_x - x) if other.waits_for & node.ranks else 0,
            )
    for node, x, y in placed:
        doing = map(style.plain, textwrap.wrap(node.doing, 48, max_lines=2))
        site = [style.plain(_short(node.site), 44)] if node.site else []
        label = "<br>".join([f"<b>{phrases.ranks(node.ranks, 3)}</b>", *doing, *site])
        side = {"yanchor": "bottom", "yshift": 22} if y > 0.1 else {"yanchor": "top", "yshift": -22}
        figure.add_annotation(x=x, y=y, text=label, showarrow=False, font_size=13, **side)
    blamed = sum(not node.ranks.isdisjoint(finding.ranks) for node in nodes)  # they come first
    for name, colour, symbol, own in (
        ("at fault", style.RED, "diamond", slice(blamed)),
        ("waiting", style.BLUE, "circle", slice(blamed, None)),
    ):
        look = {"mode": "markers", "marker": {"size": 30, "color": colour, "symbol": symbol}}
        figure.add_scatter(x=xs[own], y=ys[own], name=name, hoverinfo="skip", **look)
    return figure


def evidence_panel(finding: Finding) -> Markup:
    evidence = msgspec.convert(finding.evidence, _Evidence)

    blamed = set(finding.ranks)
    waits: dict[int, list[_Wait]] = defaultdict(list)
    for wait in evidence.waits:
        for rank in wait.waiting:
            waits[rank].append(wait)

    def state(rank: int) -> Hashable:
        return rank in blamed, *((wait.op, wait.step, wait.site) for wait in waits[rank])

    def calls(ranks: list[int], issued: list[Collective]) -> Iterator[tuple[list[int], Markup]]:
        """Ranks that made the same calls need not wait in the same."""
        return ((own, _calls(issued, waits[own[0]])) for own in _split(ranks, state))

    sections = {
        "Stacks": [
            (own, _stack(stack.frames))
            for stack in evidence.stacks
            for own in _split(stack.ranks, blamed.__contains__)
        ],
        "The calls that differ": [
            column for call in evidence.calls for column in calls(call.ranks, [call])
        ],
        "Last collectives": [
            column for group in evidence.recent for column in calls(group.ranks, group.calls)
        ],
    }
    return join([_columns(title, finding, groups) for title, groups in sections.items() if groups])


def _split(ranks: list[int], by: Callable[[int], Hashable]) -> list[list[int]]:
    parts = defaultdict(list)
    for rank in ranks:
        parts[by(rank)].append(rank)
    return list(parts.values())


def _columns(title: str, finding: Finding, groups: list[tuple[list[int], Markup]]) -> Markup:
    """A column for each group of ranks, those at fault first."""
    columns = []
    for ranks, body in sorted(groups, key=lambda group: set(group[0]).isdisjoint(finding.ranks)):
        blamed = not set(ranks).isdisjoint(finding.ranks)
        pill = blamed and tag("span.pill.error", "at fault")
        head = tag("div.head", tag("b", phrases.ranks(ranks, 3)), pill)
        columns.append(tag("div.blamed" if blamed else "div", head, body))
    rest = columns[MAX_COLUMNS:]
    more = bool(rest) and folded(f"{len(rest):,} more", tag("div.columns", rest))
    return section(title, tag("div.columns", columns[:MAX_COLUMNS]), more)


def _calls(calls: list[Collective], waits: list[_Wait]) -> Markup:
    # A wait can stand for several groups, so its group and number may be another's.
    latest = {(call.op, call.step, call.site): call for call in calls}
    awaited = [latest.get((wait.op, wait.step, wait.site), wait) for wait in waits]
    # What a rank waits in comes last, even if it issued other calls afterwards.
    shown = [*(call for call in calls if call not in awaited), *awaited][-MAX_CALLS:]

    def row(call: Collective) -> list[object]:
        peer = "" if call.peer is None else f" with rank {call.peer}"
        name = tag("span", call.op, peer, title=f"group {call.group}, number {call.seq}")
        return [
            call.step,
            [name, " ", call in awaited and tag("span.pill.warning", "waiting")],
            f"{value_text(call.dtype)} {value_text(call.shape)}",
            tag("code", _short(call.site), title=call.site),
        ]

    return table(("step", "collective", "tensor", "called at"), map(row, shown))


def _stack(frames: list[Frame]) -> Markup:
    """The user's frames stand out. Between them, libraries' frames are folded away."""
    parts: list[Markup] = []
    for own, stretch in groupby(frames, lambda frame: frame.own):
        run = list(stretch)
        shown = list(map(_frame, run))
        label = f"{phrases.count(len(run), 'library frame')}, down to {run[-1].function}"
        parts += shown if own else [folded(label, shown)]
    return tag("div.stack", parts)


def _frame(frame: Frame) -> Markup:
    where = f"{_short(frame.file)}:{frame.line} in {frame.function}"
    code = tag("b" if frame.own else "span", frame.code)
    return tag("div.frame", tag("span.muted", where, title=frame.file), code)
