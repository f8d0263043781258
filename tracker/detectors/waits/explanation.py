"""Turns the waits of a stalled job into a finding."""

import json
from dataclasses import dataclass
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.detectors.waits import reasons, wording
from tracker.detectors.waits.calls import Call
from tracker.detectors.waits.chains import Wait
from tracker.detectors.waits.reasons import Reason
from tracker.detectors.waits.standing import Standings

MOST_SHOWN = 6  # links and stacks in the terminal
MOST_KEPT = 32
FRAMES_SHOWN = 4


@dataclass(frozen=True)
class Link:
    """Ranks that wait in the same call, and those that they need."""

    call: Call
    waiting: list[int]
    absent: list[int]

    def __str__(self) -> str:
        needed = f" for {phrases.ranks(self.absent)}" if self.absent else ""
        return f"{wording.doing(self.waiting, 'waits', 'wait')} in {self.call.where}{needed}"

    def to_json(self) -> dict[str, Any]:
        call = {key: getattr(self.call, key) for key in ("op", "site", "step", "group", "seq")}
        return call | {"waiting": self.waiting, "absent": self.absent}


def links_of(waits: dict[int, list[Wait]]) -> list[Link]:
    """The earliest first."""
    first = {rank: next((w for w in own if w.awaited), own[0]) for rank, own in waits.items()}
    alike = wording.grouped((r, (w.call.op, w.call.site, w.call.step)) for r, w in first.items())
    sides: list[list[int]] = []
    for ranks in alike.values():
        # On one line, ranks wait for each other if they gave it different groups or tensors.
        is_mutual = any(not one.isdisjoint(ranks) for one in {first[r].awaited for r in ranks})
        apart = ((r, is_mutual and (first[r].call.group, first[r].call.signature)) for r in ranks)
        sides += wording.grouped(apart).values()
    links = []
    for ranks in sides:
        needed = frozenset[int]().union(*{first[rank].awaited for rank in ranks})
        links.append(Link(first[ranks[0]].call, ranks, sorted(needed)))
    return sorted(links, key=lambda link: link.call.step or 0)


def explain(
    standings: Standings, waits: dict[int, list[Wait]], proved: bool, idle: float, now: float
) -> Finding:
    links = links_of(waits)
    blamed, told = _blame(standings, links, proved, now)
    links.sort(key=lambda link: (set(link.absent).isdisjoint(blamed), link.call.step or 0))
    why = wording.grouped(told.items())
    causes = [reason.about(ranks) for reason, ranks in why.items()]
    clauses = [str(link) for link in links[: 1 if causes else 2]]
    if links and not links[0].absent:
        clauses[-1] += ", which every rank has issued"
    sentences = ["; ".join(clauses)] if clauses else []
    sentences += ["; ".join(causes[:2])] if causes else []
    if proved and (order := _opposite_order(standings, links)):
        sentences.append(order)
    sentences.append(
        "this is a deadlock" if proved else f"no progress for {phrases.duration(idle)}"
    )

    live = {rank: one for rank, one in standings.items() if not one.process.ended}
    stacks = wording.grouped((r, json.dumps(one.stack)) for r, one in live.items() if one.stack)
    shown = sorted(stacks.items(), key=lambda item: set(item[1]).isdisjoint(blamed))[:MOST_KEPT]
    frames = [{"ranks": ranks, "frames": json.loads(stack)} for stack, ranks in shown]
    recent = wording.grouped((r, tuple(one.recent)) for r, one in standings.items() if one.recent)
    details = [f"{phrases.sentence(str(link))}." for link in links[len(clauses) : MOST_SHOWN]]
    details += [f"{phrases.sentence(cause)}." for cause in causes[2:MOST_SHOWN]]
    details += [line for stack in frames[:MOST_SHOWN] for line in stack_lines(**stack)]
    evidence: dict[str, Any] = {
        "waits": [link.to_json() for link in links[:MOST_KEPT]],
        "reasons": [{"ranks": ranks, "reason": reason.clause} for reason, ranks in why.items()],
        "stacks": frames,
        "recent": [
            {"ranks": ranks, "calls": [call.to_json() for call in calls]}
            for calls, ranks in list(recent.items())[:MOST_KEPT]
        ],
        "seconds": round(idle, 1),
        "proved": proved,
        "details": details,
    }
    if links:
        evidence["awaited"] = links[0].to_json()
    steps = [link.call.step for link in links if link.call.step]
    return Finding(
        Kind.HANG,
        Severity.ERROR,
        summary=" ".join(f"{phrases.sentence(text)}." for text in sentences),
        advice=next(iter(why)).advice if why else _advice(links),
        step=min(steps or [one.step for one in live.values()]),
        ranks=tuple(blamed),
        evidence=evidence,
    )


def _blame(
    standings: Standings, links: list[Link], proved: bool, now: float
) -> tuple[list[int], dict[int, Reason]]:
    """The ranks at fault, and the reasons that are known."""
    waiting = {rank for link in links for rank in link.waiting}
    needed = {rank for link in links for rank in link.absent}
    diverged: dict[int, Reason] = {}
    for link in reversed(links):
        others = [standings[rank] for rank in link.waiting]
        for rank in standings.keys() & link.absent:
            if reason := reasons.divergence(standings[rank], others, link.call.step):
                diverged[rank] = reason
    roots = needed - waiting
    if not needed:
        roots = {rank for rank, one in standings.items() if not one.process.ended} - waiting
        roots = _without_waiters(standings, roots, now)
        roots = {rank for rank in roots if standings[rank].silence(now)} or roots
    elif proved:
        roots = {rank for rank in roots & standings.keys() if standings[rank].process.ended}
    else:
        roots = _without_waiters(standings, roots, now)
    if roots:
        told = {r: diverged.get(r) or reasons.whereabouts(standings.get(r), now) for r in roots}
        return sorted(roots), told
    if diverged:
        return sorted(diverged), diverged
    # A circle. Ranks that only wait for it are not part of it.
    circle = [link for link in links if not needed.isdisjoint(link.waiting)] or links
    ahead = {r for link in circle if link.call.step != circle[0].call.step for r in link.waiting}
    if circle[0].absent and ahead.issuperset(circle[0].absent):
        return circle[0].absent, {}
    return wording.odd_ones(link.waiting for link in circle), {}


def _opposite_order(standings: Standings, links: list[Link]) -> str | None:
    """Where each side has issued the other's collective too, behind its own."""
    if len(links) < 2 or any(link.call.is_transfer for link in links[:2]):
        return None
    groups = [link.call.group for link in links[:2]]
    for link, other in (links[:2], links[1::-1]):
        queued = (standings[rank].stall.get("queued", {}) for rank in other.waiting)
        if not any(own.get(link.call.group) == link.call.seq for own in queued):
            return None
    return f"they entered process groups {groups[0]} and {groups[1]} in opposite order"


def _without_waiters(standings: Standings, ranks: set[int], now: float) -> set[int]:
    """Ranks that may only be waiting on their GPUs, in calls that cannot be seen, are not blamed
    beside one whose host stands still."""
    known = {rank: standings[rank] for rank in ranks & standings.keys()}
    waiters = {
        r for r, one in known.items() if one.gpu_is_behind or reasons.may_wait_for_gpu(one, now)
    }
    heard = {rank for rank in waiters if not known[rank].silence(now)}
    return (ranks - waiters) or heard or ranks


def _advice(links: list[Link]) -> str:
    if not any(link.absent for link in links):
        return "No rank is missing, so look at the network and the devices, and at their logs."
    if all(link.call.is_transfer for link in links):
        return (
            "A send waits for its receive. Have one side receive first, or use isend and irecv, "
            "and check the peers and tags."
        )
    return reasons.SAME_ORDER


def stack_lines(ranks: list[int], frames: list[dict[str, Any]]) -> list[str]:
    """The user's innermost frames, and the very innermost where that is a library's."""
    shown = [frame for frame in frames if frame.get("own")][-FRAMES_SHOWN:]
    if not frames[-1].get("own"):
        shown.append(frames[-1])
    lines = [
        f"  {frame['file']}:{frame['line']} in {frame['function']}"
        + (f": {frame['code']}" if frame.get("code") else "")
        for frame in shown
    ]
    return [f"Stack of {phrases.ranks(ranks)}:", *lines]
