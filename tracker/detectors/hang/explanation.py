"""Turns the waits of a stalled job into a finding: who is to blame, why, and what to do."""

from dataclasses import dataclass
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.collectives import call_json, is_p2p, located, signature
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import group_ranks, majority
from tracker.analysis.rank_state import RankState, RankStates
from tracker.analysis.rank_status import SAME_ORDER, Cause, Reason, absence_reason, distinct_stacks
from tracker.analysis.wait_graph import WaitGraph
from tracker.detectors.base import FindingKind
from tracker.runners.probe.events import Collective

HANG = FindingKind(
    "hang",
    meaning="The job has stopped making progress, and these ranks hold it up.",
    remedy="Look at the stacks of the ranks that it names, not of those that wait for them.",
    causes=("collective_mismatch", "overflow_disagreement", "crash"),
    stops_job=True,
)

MAX_SHOWN = 6  # waits and stacks in the terminal
MAX_KEPT = 32  # in the evidence
_PLURALS = {"is": "are", "was": "were", "has": "have", "waits": "wait"}


@dataclass(frozen=True)
class _Edge:
    """Ranks that wait in the same call, and those that they wait for."""

    call: Collective
    waiting: list[int]
    absent: list[int]

    def __str__(self) -> str:
        whom = "each other" if self.absent == self.waiting else phrases.ranks(self.absent)
        awaited = f" for {whom}" if self.absent else ""
        return _about(self.waiting, f"waits in {located(self.call)}{awaited}")

    def to_json(self) -> dict[str, Any]:
        call = self.call
        where = {"op": call.op, "site": call.site, "step": call.step, "group": call.group}
        return where | {"seq": call.seq or 0, "waiting": self.waiting, "absent": self.absent}


def explain(graph: WaitGraph, idle: float) -> Finding:
    states, is_deadlock, edges = graph.states, bool(graph.deadlocked), _edges(graph)
    blamed, reasons = _blame(graph, edges)
    edges.sort(key=lambda edge: (set(edge.absent).isdisjoint(blamed), edge.call.step))
    why = group_ranks(reasons.items())
    causes = [_about(ranks, reason.clause) for reason, ranks in why.items()]
    clauses = [str(edge) for edge in edges[: 1 if causes else 2]]
    # A wait that has the number 0 is for a tensor, and no call that the other ranks make too.
    if edges and not edges[0].absent and edges[0].call.seq != 0:
        clauses[-1] += ", which every rank has called"
    crossed = _crossed_groups(states, edges) if is_deadlock else []
    sentences = [
        "; ".join(clauses),
        "; ".join(causes[:2]),
        f"they entered process groups {' and '.join(crossed)} in opposite order" if crossed else "",
        "this is a deadlock" if is_deadlock else f"no progress for {phrases.duration(idle)}",
    ]

    alive = states.alive()
    stacks = distinct_stacks((rank, state.stall.stack) for rank, state in alive.items())
    stacks.sort(key=lambda stack: set(stack.ranks).isdisjoint(blamed))
    recent = {rank: list(map(call_json, state.recent)) for rank, state in states.items()}
    same_recent = group_ranks((rank, repr(calls)) for rank, calls in recent.items() if calls)
    rest = [*map(str, edges[len(clauses) : MAX_SHOWN]), *causes[2:MAX_SHOWN]]
    evidence: dict[str, Any] = {
        "waits": [edge.to_json() for edge in edges[:MAX_KEPT]],
        "reasons": [
            {"ranks": ranks, "reason": reason.clause, "cause": reason.cause.name.lower()}
            for reason, ranks in why.items()
        ],
        "stacks": [
            {"ranks": ranks, "frames": [frame.as_dict() for frame in frames]}
            for ranks, frames in stacks[:MAX_KEPT]
        ],
        "recent": [
            {"ranks": ranks, "calls": recent[ranks[0]]}
            for ranks in list(same_recent.values())[:MAX_KEPT]
        ],
        "seconds": round(idle, 1),
        "proved": is_deadlock,
        "details": [f"{phrases.sentence(text)}." for text in rest]
        + [line for stack in stacks[:MAX_SHOWN] for line in stack.lines()],
    }
    if edges:
        evidence["awaited"] = edges[0].to_json()
    if crossed:
        evidence["opposite_order"] = crossed
    # A rank that only generates counts no steps.
    training = {rank: state for rank, state in alive.items() if not state.process.is_inference}
    steps = [
        e.call.step for e in edges if e.call.step and not training.keys().isdisjoint(e.waiting)
    ]
    return Finding(
        HANG.name,
        Severity.ERROR,
        summary=" ".join(f"{phrases.sentence(text)}." for text in sentences if text),
        advice=next(iter(why)).cause.value if why else _advice_without_reason(edges),
        step=min(steps or [state.step for state in (training or alive).values()]),
        ranks=tuple(blamed),
        evidence=evidence,
    )


def _about(ranks: list[int], clause: str) -> str:
    """`rank 1 is ...` or `ranks 1-2 are ...`."""
    verb, _, rest = clause.partition(" ")
    return f"{phrases.ranks(ranks)} {_PLURALS.get(verb, verb) if len(ranks) > 1 else verb} {rest}"


def _edges(graph: WaitGraph) -> list[_Edge]:
    """The earliest first. Of a deadlock, only the ranks that it holds."""
    waits = {rank: graph.waits[rank] for rank in graph.deadlocked or graph.waits}
    first = {rank: next((w for w in own if w.awaited), own[0]) for rank, own in waits.items()}
    same_line = group_ranks((r, (w.call.op, w.call.site, w.call.step)) for r, w in first.items())
    edges = []
    for ranks in same_line.values():
        # On one line, ranks wait for each other if they gave it different groups or tensors.
        is_mutual = any(not one.isdisjoint(ranks) for one in {first[r].awaited for r in ranks})
        keys = ((r, is_mutual and (first[r].call.group, signature(first[r].call))) for r in ranks)
        for side in group_ranks(keys).values():
            awaited = frozenset[int]().union(*{first[rank].awaited for rank in side})
            edges.append(_Edge(first[side[0]].call, side, sorted(awaited)))
    return sorted(edges, key=lambda edge: edge.call.step)


def _blame(graph: WaitGraph, edges: list[_Edge]) -> tuple[list[int], dict[int, Reason]]:
    """The ranks at fault, and the reasons that are known."""
    states, now = graph.states, graph.now
    waiting = {rank for edge in edges for rank in edge.waiting}
    awaited = {rank for edge in edges for rank in edge.absent}
    diverged: dict[int, Reason] = {}
    for edge in reversed(edges):
        others = [states[rank] for rank in edge.waiting]
        for rank in states.keys() & edge.absent:
            if reason := _divergence(states[rank], others, edge.call.step):
                diverged[rank] = reason
    if not awaited:
        roots = _without_gpu_waiters(states, states.alive().keys() - waiting, now)
        roots = {rank for rank in roots if states[rank].silence(now)} or roots
    elif graph.deadlocked:
        roots = {rank for rank in (awaited - waiting) & states.keys() if states[rank].process.ended}
    else:
        roots = _without_gpu_waiters(states, awaited - waiting, now)
    reasons = {rank: diverged.get(rank) or absence_reason(states.get(rank), now) for rank in roots}
    if reasons := reasons or diverged:
        return sorted(reasons), reasons
    # A cycle. Ranks that only wait for it are not part of it.
    cycle = [edge for edge in edges if not awaited.isdisjoint(edge.waiting)] or edges
    ahead = {r for edge in cycle if edge.call.step != cycle[0].call.step for r in edge.waiting}
    members = {rank for edge in cycle for rank in edge.waiting}
    all_count = not any(states[rank].process.is_inference for rank in members)
    if all_count and cycle[0].absent and ahead.issuperset(cycle[0].absent):
        return cycle[0].absent, {}
    return sorted(members.difference(majority(edge.waiting for edge in cycle)) or members), {}


def _divergence(state: RankState, waiting: list[RankState], step: int) -> Reason | None:
    """What sent a rank down another path than those that wait for it."""
    if state.overflowed(step) and not all(other.overflowed(step) for other in waiting):
        clause = f"overflowed at step {phrases.step(step)} and skipped that call"
        return Reason(Cause.OVERFLOWED, clause)
    if error := state.stall.handling:
        return Reason(Cause.HANDLING_EXCEPTION, f"is handling an exception ({error})")
    if state.stall.exhausted and state.is_blocked and not all(o.stall.exhausted for o in waiting):
        clause = f"ran out of batches after step {phrases.step(state.step - 1)}"
        return Reason(Cause.OUT_OF_BATCHES, clause)
    return None


def _crossed_groups(states: RankStates, edges: list[_Edge]) -> list[str]:
    """Two groups, if each side has the other's collective queued behind its own."""
    if len(edges) < 2 or any(is_p2p(edge.call) for edge in edges[:2]):
        return []
    for edge, other in (edges[:2], edges[1::-1]):
        queued = {states[rank].first_queued(edge.call.group or "") for rank in other.waiting}
        if (edge.call.seq or 0) not in queued:
            return []
    return [str(edge.call.group) for edge in edges[:2]]


def _without_gpu_waiters(states: RankStates, ranks: set[int], now: float) -> set[int]:
    """A rank may only be waiting on its GPU, in a call that cannot be seen. So it is not blamed
    beside one whose host is stuck."""
    waiters = {rank for rank in ranks & states.keys() if _may_wait_for_gpu(states[rank], now)}
    heard = {rank for rank in waiters if not states[rank].silence(now)}
    return (ranks - waiters) or heard or ranks


def _may_wait_for_gpu(state: RankState, now: float) -> bool:
    """A wait for the device spins, and some calls hold the GIL while they wait."""
    is_on_gpu = (state.process.device or "").startswith("cuda")
    is_stopped = state.cpu_while_silent is not None and state.cpu_while_silent < 1
    is_silent = state.silence(now) > 0 and not state.process.node.has_vanished
    return state.gpu_is_behind or (is_on_gpu and is_silent and not is_stopped)


def _advice_without_reason(edges: list[_Edge]) -> str:
    if not any(edge.absent for edge in edges):
        return "No rank is missing, so look at the network and the devices, and at their logs."
    if all(is_p2p(edge.call) for edge in edges):
        return (
            "A send blocks until it is received. Have one side receive first, or use isend and "
            "irecv, and check the peers and tags."
        )
    return SAME_ORDER
