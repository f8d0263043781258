"""Ranks that issued different calls at the same position of a group.

Calls come from two sources. The Flight Recorder has them all, but is read only now and then. And a
rank announces a call, in a `call` event, unless it has made the same pair of calls before. So a
rank that passes a position without announcing anything has repeated an earlier call. Where
sizes vary, a rank announces repeated calls too.
"""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, permutations
from typing import NamedTuple

from tracker.analysis import phrases
from tracker.analysis.collectives import (
    Signature,
    call_json,
    has_splits,
    has_uneven_splits,
    is_p2p,
    signature,
    signatures_conflict,
    with_valid_step,
)
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import group_ranks, majority
from tracker.analysis.rank_status import SAME_ORDER
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector, FindingKind
from tracker.runners.probe.events import (
    CallEvent,
    Collective,
    CollectivesEvent,
    Event,
    GroupEvent,
    HeartbeatEvent,
    InstrumentFailedEvent,
    IssuedEvent,
    StallEvent,
)
from tracker.runners.probe.instruments.collectives.calls import MAX_SPLITS

COLLECTIVE_MISMATCH = FindingKind(
    "collective_mismatch",
    meaning="Ranks called different collectives, or one with different sizes, dtypes or options.",
    remedy="Make every rank of a group call the same collectives, in the same order.",
    causes=("overflow_disagreement",),
    stops_job=True,
    needs_all="events",
)

MAX_OPEN = 20_000
ABORT_WITHIN_S = 5.0  # gloo aborts as the data arrives; an abort after a long wait is a timeout
# The calls that the Flight Recorder names as a `call` event does.
_NAMED_ALIKE = {"all_reduce", "broadcast", "reduce", "all_gather", "barrier"}

Calls = dict[int, Collective]  # by rank
Split = tuple[int | None, int | None]  # how many values are sent, and how many are expected


class _Members(tuple[int, ...]):
    def __hash__(self) -> int:
        """A tuple's would go through all the ranks, for each call of each of them."""
        return hash((len(self), self[:2], self[-1:]))


class _Position(NamedTuple):
    members: _Members
    channel: str
    seq: int
    announced: bool  # the two sources name calls differently, so they are compared apart

    def conflict(self, a: int, a_call: Collective, b: int, b_call: Collective) -> bool:
        if signatures_conflict(a_call, b_call):
            return True
        if not (has_splits(a_call) and has_splits(b_call)):
            return False
        splits = self.split(a, a_call, b, b_call), self.split(b, b_call, a, a_call)
        return a_call.dtype != b_call.dtype or any(sent != expected for sent, expected in splits)

    def split(self, sender: int, sending: Collective, to: int, receiving: Collective) -> Split:
        assert isinstance(sending, CallEvent) and isinstance(receiving, CallEvent)
        return self._count(sending.sends, to), self._count(receiving.receives, sender)

    def _count(self, counts: list[int] | int | None, rank: int) -> int | None:
        return counts[self.members.index(rank)] if isinstance(counts, list) else counts


class CollectiveMismatch(Detector):
    """Only the first counts: after it, the ranks' positions no longer correspond."""

    KINDS = (COLLECTIVE_MISMATCH,)
    EVENTS = (
        *(GroupEvent, CallEvent, CollectivesEvent, StallEvent),
        *(HeartbeatEvent, IssuedEvent, InstrumentFailedEvent),
    )

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._groups: dict[tuple[int, str | None], _Members] = {}  # by rank and name
        self._interned: dict[_Members, _Members] = {}
        self._open: dict[_Position, Calls] = {}  # until all are known to agree
        self._conflicts: set[_Position] = set()
        self._unanswered: set[_Position] = set()  # announced, but not by every member
        self._announced: dict[tuple[int, str], dict[object, CallEvent]] = defaultdict(dict)
        self._latest: dict[int, CallEvent] = {}  # by rank
        self._issued: dict[tuple[int, str], int] = {}
        self._mute: set[int] = set()  # ranks that no longer announce calls
        self._receives_from_any: set[tuple[int, str | None]] = set()

    def see_event(self, process: Process, event: Event) -> None:
        if (rank := process.rank) is None:
            return
        match event:
            case HeartbeatEvent() | IssuedEvent():
                self._issued.update(((rank, name), n) for name, n in (event.issued or {}).items())
            case GroupEvent():
                members = _Members(event.ranks)
                self._groups[rank, event.name] = self._interned.setdefault(members, members)
            case CallEvent():
                self._see_announced(rank, event)
            case InstrumentFailedEvent(instrument="calls"):
                self._mute.add(rank)
            # Older torch numbers NCCL's sends as collectives, so only pending ones are compared.
            case CollectivesEvent():
                self._see_recorded(rank, (call for call in event.entries if not call.backend))
            case StallEvent(blocked=False):
                self._see_recorded(rank, event.pending)
            # The call that blocks a rank is the Flight Recorder's only where that gave a timeout.
            case StallEvent() if event.timeout:
                self._see_recorded(rank, (call for call in event.pending if call.backend))

    def _see_recorded(self, rank: int, calls: Iterable[Collective]) -> None:
        for call in calls:
            if (members := self._groups.get((rank, call.group))) and call.seq and not is_p2p(call):
                self._add(_Position(members, call.group or "", call.seq, False), rank, call)

    def _see_announced(self, rank: int, call: CallEvent) -> None:
        self._latest[rank] = call
        if call.last:
            self._mute.add(rank)
        if not is_p2p(call):
            members = self._groups.get((rank, call.group), _Members())
        elif call.peer is not None:
            members = _Members(sorted({rank, call.peer}))
        else:
            self._receives_from_any.add((rank, call.group))
            return
        if len(members) > 1:
            if rank not in self._mute:
                pattern = call.after, signature(call), call.dtype, str((call.sends, call.receives))
                self._announced[rank, call.channel].setdefault(pattern, call)
            self._add(_Position(members, call.channel, call.seq or 0, True), rank, call)

    def _add(self, position: _Position, rank: int, call: Collective) -> None:
        calls = self._open.setdefault(position, {})
        is_known = call is next(iter(calls.values()), None)  # equal events share their calls
        others = () if is_known else _representatives(calls, call)
        if others and any(position.conflict(rank, call, r, calls[r]) for r in others):
            self._conflicts.add(position)
        calls[rank] = call
        if len(calls) == len(position.members):
            self._unanswered.discard(position)
            if position not in self._conflicts:
                del self._open[position]
        elif position.announced:
            self._unanswered.add(position)
        if len(self._open) > MAX_OPEN:
            oldest = next(p for p in self._open if p not in self._conflicts or p == position)
            if oldest not in self._conflicts:
                del self._open[oldest]
                self._unanswered.discard(oldest)

    def findings(self, now: float) -> Iterator[Finding]:
        if first := min(self._mismatches(), key=_order, default=None):
            finding = _finding(*first, logged=self._open[first[0]].keys())
            yield with_valid_step(finding, self.attempt, self._latest.values())

    def _mismatches(self) -> Iterator[tuple[_Position, Calls]]:
        for position in self._conflicts | self._unanswered:
            calls = self._open[position]
            first = calls[min(calls)]
            receivers = ((rank, first.group) for rank in position.members)
            if is_p2p(first) and not self._receives_from_any.isdisjoint(receivers):
                continue
            inferred = {}
            if position.announced:
                announcers = _representatives(sorted(calls), first)
                for rank in set(position.members) - calls.keys():
                    answers = (self._inferred(position, rank, other) for other in announcers)
                    if call := next(filter(None, answers), None):
                        inferred[rank] = call
            if inferred or position in self._conflicts:
                yield position, calls | inferred

    def _inferred(self, position: _Position, rank: int, announcer: int) -> Collective | None:
        """What a rank that announced nothing issued instead, if that is known to conflict."""
        new = self._open[position][announcer]
        assert isinstance(new, CallEvent)
        recorded = self._open.get(position._replace(announced=False), {}).get(rank)
        is_comparable = recorded and {recorded.op, new.op} <= _NAMED_ALIKE
        if recorded and is_comparable and signatures_conflict(recorded, new):
            return recorded
        process = self.attempt.ranks.get(rank)
        if process is None or rank in self._mute:
            return None
        announced = self._announced[rank, position.channel].values()
        similar = [one for one in announced if one.after == new.after]
        earlier = [one for one in similar if (one.seq or 0) < position.seq]
        aborted_announcer = process.ended and self._aborted_at_once(announcer, new)
        has_passed = self._issued.get((rank, position.channel), 0) >= position.seq
        has_reached = has_passed or aborted_announcer or _aborted_in(process, new)

        def all_conflict(calls: list[CallEvent]) -> bool:
            return all(position.conflict(rank, call, announcer, new) for call in calls)

        if has_reached and earlier and all_conflict(earlier):
            if len(earlier) == 1:
                return replace(earlier[0], step=new.step, seq=new.seq)
            op = earlier[0].op if len({one.op for one in earlier}) == 1 else "call"
        elif aborted_announcer and not recorded and all_conflict(similar):
            op = "collective"  # the rank was ended before it could log anything
        else:
            return None
        return Collective(op=f"another {op}", step=new.step, group=new.group, seq=new.seq)

    def _aborted_at_once(self, rank: int, call: CallEvent) -> bool:
        process = self.attempt.ranks[rank]
        is_last = self._latest[rank] is call and process.last_time - call.time < ABORT_WITHIN_S
        return is_last and not is_p2p(call) and _aborted_in(process, call)


def _aborted_in(process: Process, call: Collective) -> bool:
    """In that call's step, as gloo does on a mismatch. NCCL checks nothing: it times out."""
    aborted = process.exit_code == -signal.SIGABRT
    return aborted and not call.backend and process.steps + 1 == call.step


def _representatives(ranks: Iterable[int], call: Collective) -> list[int]:
    """The ranks to compare a call with. One stands for all, unless each has splits of its own."""
    return list(islice(ranks, MAX_SPLITS if has_splits(call) else 1))


def _order(mismatch: tuple[_Position, Calls]) -> tuple[object, ...]:
    """Of a chain of sends, the first is the cause. `call` events say more than the recorder."""
    at, calls = mismatch
    step = min(call.step for call in calls.values())
    return step, at.channel, at.seq, -len(calls), not at.announced, at.members


def _finding(position: _Position, calls: Calls, logged: Iterable[int]) -> Finding:
    first = calls[min(calls)]
    sides = group_ranks((rank, _side(call)) for rank, call in calls.items())
    described = group_ranks((rank, _described(call)) for rank, call in calls.items())
    clause, *others = (f"{phrases.ranks(ranks)} called {what}" for what, ranks in described.items())
    summary = phrases.sentence(clause) + (f", but {phrases.listed(others, 2)}." if others else ".")
    advice = _advice(first, list(sides))
    # In a tie, the ranks that broke their pattern. An abort leaves few ranks to vote.
    usual = majority(sides.values()) or (() if is_p2p(first) else calls.keys() - logged)
    blamed = tuple(sorted(calls.keys() - usual))
    which = f"message {position.seq} between" if is_p2p(first) else f"collective {position.seq} of"
    evidence = {
        "group": list(position.members),
        "seq": position.seq,
        "calls": [call_json(calls[ranks[0]]) | {"ranks": ranks} for ranks in described.values()],
        "details": [f"This is {which} {phrases.ranks(position.members)}."],
    }
    is_uneven = any(map(has_uneven_splits, calls.values()))
    if (is_uneven or len(sides) == 1) and (wrong := _wrong_splits(position, calls)):
        (sender, receiver), (sent, expected) = next(iter(wrong.items()))
        summary += (
            f" Rank {sender} sends {sent} values to rank {receiver}, which expects {expected}."
        )
        advice = "Exchange the sizes first, and size each rank's output by what the others send."
        evidence["split"] = {"from": sender, "to": receiver, "sent": sent, "expected": expected}
        involved = Counter(rank for pair in wrong for rank in pair)
        blamed = tuple(sorted(r for r, n in involved.items() if n == max(involved.values())))
    kind, step = COLLECTIVE_MISMATCH.name, min(call.step for call in calls.values())
    return Finding(kind, Severity.ERROR, summary, advice, step, blamed, evidence=evidence)


def _wrong_splits(position: _Position, calls: Calls) -> dict[tuple[int, int], Split]:
    """By sender and receiver."""
    ranks = sorted(rank for rank, call in calls.items() if has_splits(call))
    if len(ranks) > MAX_SPLITS or len({calls[rank].op for rank in ranks}) > 1:
        return {}
    splits = {(a, b): position.split(a, calls[a], b, calls[b]) for a, b in permutations(ranks, 2)}
    return {pair: sizes for pair, sizes in splits.items() if sizes[0] != sizes[1]}


def _described(call: Collective) -> str:
    """`all_reduce (sum) on float32 [4, 8] at train.py:12`."""
    options, site = signature(call).options, f" at {call.site}" if call.site else ""
    shape = "in uneven splits" if has_uneven_splits(call) else call.shape
    tensor = "" if shape is None else f" on {call.dtype} {shape}"
    return f"{call.op} ({options}){tensor}{site}" if options else f"{call.op}{tensor}{site}"


def _side(call: Collective) -> Signature:
    """Equal on the ranks that agree."""
    if isinstance(call, CallEvent) and has_splits(call) and not has_uneven_splits(call):
        return signature(call)._replace(size=(call.sends, call.receives), dtype=call.dtype)
    return signature(call)


def _advice(call: Collective, sides: list[Signature]) -> str:
    if len({side.op.removeprefix("another ") for side in sides}) > 1 and not is_p2p(call):
        return SAME_ORDER
    is_vague = any(side.op.startswith("another ") for side in sides)
    if len({(side.size, side.dtype) for side in sides}) == 1 and not is_vague:
        return "Give every rank the same reduction and the same source or destination rank."
    if is_p2p(call):
        return "Give the receiver a buffer of the sender's shape and dtype; send the shape first."
    return (
        "Give every rank a tensor of the same size and dtype: pad it, or gather the sizes first. "
        "If they should be equal already, a rank has skipped a collective."
    )
