"""Ranks that issued different calls at the same position."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, permutations

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector
from tracker.detectors.waits import wording
from tracker.detectors.waits.calls import Call
from tracker.detectors.waits.reasons import SAME_ORDER
from tracker.detectors.waits.untrained import Untrained
from tracker.runners.probe.events import Event
from tracker.runners.probe.instruments.waits.parts import MAX_LISTED

MOST_OPEN = 20_000
AT_ONCE_S = 5.0  # gloo aborts as the data arrives; an abort after a long wait is a timeout
# The calls that the Flight Recorder names as an announcement does.
_NAMED_ALIKE = {"all_reduce", "broadcast", "reduce", "all_gather", "barrier"}


@dataclass(frozen=True)
class Position:
    members: tuple[int, ...]
    channel: str
    seq: int
    announced: bool  # by `call` events, whose names for a call differ from the Flight Recorder's


class CollectiveMismatch(Detector):
    """Only the first counts: after it, the ranks' positions no longer correspond."""

    EVENTS = ("group", "call", "collectives", "stall", "heartbeat", "issued", "instrument_failed")

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._groups: dict[tuple[int, str | None], tuple[int, ...]] = {}
        self._memberships: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._open: dict[Position, dict[int, Call]] = {}  # until all are known to agree
        self._conflicts: set[Position] = set()
        self._unanswered: set[Position] = set()  # announced, but not by every member
        self._announced: dict[tuple[int, str], list[Call]] = defaultdict(list)
        self._latest: dict[int, tuple[Call, float]] = {}  # each rank's last announcement
        self._issued: dict[tuple[int, str], int] = {}
        self._mute: set[int] = set()  # ranks whose silence about a call proves nothing
        self._takes_any: set[tuple[int, str | None]] = set()
        self._untrained = Untrained(attempt)

    def see_event(self, process: Process, event: Event) -> None:
        rank = process.rank
        if rank is None:
            return
        self._issued.update(((rank, name), n) for name, n in event.get("issued", {}).items())
        if event["type"] == "group":
            members = tuple(event["ranks"])
            self._groups[rank, event["name"]] = self._memberships.setdefault(members, members)
        elif event["type"] == "call":
            self._see_announcement(rank, Call.from_entry(event), event)
        elif event.get("instrument") == "calls":
            self._mute.add(rank)
        # Older torch numbers NCCL's sends as collectives, so only a stall's calls are compared.
        done = [entry for entry in event.get("entries", ()) if "backend" not in entry]
        for call in map(Call.from_entry, (*done, *event.get("pending", ()))):
            members = self._groups.get((rank, call.group), ())
            is_recorded = "blocked" not in event or ("timeout" in event and call.backend)
            if members and call.seq and not call.is_transfer and is_recorded:
                self._add(Position(members, call.group or "", call.seq, False), rank, call)

    def _see_announcement(self, rank: int, call: Call, event: Event) -> None:
        self._untrained.see_call(rank, event)
        if event.get("last"):
            self._mute.add(rank)
        members = self._groups.get((rank, call.group), ())
        if call.is_transfer and call.peer is None:
            self._takes_any.add((rank, call.group))
            return
        if call.is_transfer and call.peer is not None:
            members = tuple(sorted({rank, call.peer}))
        if call.sends is not None and rank in members:
            call = replace(call, place=members.index(rank))
        if len(members) > 1:
            self._announced[rank, event["channel"]].append(call)
            self._latest[rank] = call, event["time"]
            self._add(Position(members, event["channel"], call.seq, True), rank, call)

    def _add(self, position: Position, rank: int, call: Call) -> None:
        calls = self._open.setdefault(position, {})
        if any(call.conflicts_with(calls[other]) for other in _telling(calls, call)):
            self._conflicts.add(position)
        calls[rank] = call
        if len(calls) == len(position.members):
            self._unanswered.discard(position)
            if position not in self._conflicts:
                del self._open[position]
        elif position.announced:
            self._unanswered.add(position)
        if len(self._open) > MOST_OPEN:
            oldest = next(p for p in self._open if p not in self._conflicts or p == position)
            if oldest not in self._conflicts:
                del self._open[oldest]
                self._unanswered.discard(oldest)

    def findings(self, now: float) -> Iterable[Finding]:
        found = list(self._mismatches())
        return [self._untrained.placed(_finding(*min(found, key=_order)))] if found else []

    def _mismatches(self) -> Iterator[tuple[Position, dict[int, Call]]]:
        for position in self._conflicts | self._unanswered:
            calls = self._open[position]
            first = calls[min(calls)]
            if first.is_transfer and any(
                (r, first.group) in self._takes_any for r in position.members
            ):
                continue
            implied = {}
            if position.announced:
                tellers = _telling(dict(sorted(calls.items())), first)
                for rank in set(position.members) - calls.keys():
                    answers = (self._answer(rank, position, calls[one], one) for one in tellers)
                    if call := next(filter(None, answers), None):
                        implied[rank] = call
            if implied or position in self._conflicts:
                yield position, calls | implied

    def _answer(self, rank: int, position: Position, news: Call, teller: int) -> Call | None:
        """What a rank that announced nothing issued instead, if that is known to conflict."""
        recorded = self._open.get(replace(position, announced=False), {}).get(rank)
        if recorded and {recorded.op, news.op} <= _NAMED_ALIKE and recorded.conflicts_with(news):
            return recorded
        if implied := self._implied(rank, position, news, teller):
            return implied
        return None if recorded else self._unseen(rank, position, news, teller)

    def _unseen(self, rank: int, position: Position, news: Call, teller: int) -> Call | None:
        """The teller aborted inside its call, and the other was ended before it could speak."""
        if not self._ended_by_abort(rank, news, teller) or rank in self._mute:
            return None
        told = self._announced[rank, position.channel]
        if any(call.after == news.after and not call.conflicts_with(news) for call in told):
            return None
        return Call("another collective", news.step, news.group, news.seq)

    def _ended_by_abort(self, rank: int, news: Call, teller: int) -> bool:
        process, other = self.attempt.ranks[teller], self.attempt.ranks.get(rank)
        latest, since = self._latest[teller]
        aborted = process.exit_code == -signal.SIGABRT and process.last_time - since < AT_ONCE_S
        if news.backend or not (aborted and latest is news and process.steps + 1 == news.step):
            return False
        return not news.is_transfer and other is not None and other.ended

    def _implied(self, rank: int, position: Position, news: Call, teller: int) -> Call | None:
        """A rank that passed a position without a word repeated an earlier pair of calls."""
        process, told = self.attempt.ranks.get(rank), self._announced[rank, position.channel]
        known = [call for call in told if call.seq < position.seq and call.after == news.after]
        if process is None or rank in self._mute or not known:
            return None
        aborted = (
            news.backend is None  # NCCL checks nothing; its abort is a timeout
            and process.exit_code == -signal.SIGABRT
            and process.steps + 1 == news.step
        )
        passed = self._issued.get((rank, position.channel), 0) >= position.seq
        aborted = aborted or self._ended_by_abort(rank, news, teller)
        if not (passed or aborted) or not all(call.conflicts_with(news) for call in known):
            return None
        call = replace(known[-1], step=news.step, seq=news.seq)
        if len(known) == 1:
            return call
        same_op = all(other.op == call.op for other in known)
        return Call(f"another {call.op if same_op else 'call'}", news.step, news.group, news.seq)


def _telling(calls: dict[int, Call], call: Call) -> list[int]:
    """The ranks to hold a call against. One speaks for all, unless each has parts of its own."""
    return list(islice(calls, 1 if call.sends is None else MAX_LISTED))


def _misfits(calls: dict[int, Call]) -> list[tuple[int, int]]:
    """Each sender and receiver that disagree on the size of the part between them."""
    parted = [rank for rank, call in sorted(calls.items()) if call.sends is not None]
    if len(parted) > MAX_LISTED or len({calls[rank].op for rank in parted}) > 1:
        return []
    pairs = permutations(parted, 2)
    return [(a, b) for a, b in pairs if len(set(calls[a].passes_to(calls[b]))) > 1]


def _order(found: tuple[Position, dict[int, Call]]) -> tuple[object, ...]:
    position, calls = found
    step = min(call.step or 0 for call in calls.values())
    # Of a chain of sends, the first is the cause. Announcements say more than the recorder.
    return (
        step,
        position.channel,
        position.seq,
        -len(calls),
        not position.announced,
        position.members,
    )


def _finding(position: Position, calls: dict[int, Call]) -> Finding:
    sides = wording.grouped((rank, _side(call)) for rank, call in calls.items())
    told = wording.grouped((rank, call.what) for rank, call in calls.items())
    first = calls[min(calls)]
    step = min(call.step or 0 for call in calls.values())
    clauses = [f"{phrases.ranks(ranks)} issued {what}" for what, ranks in told.items()]
    noun = "message" if first.is_transfer else "collective"
    among = "between" if first.is_transfer else "of"
    summary = phrases.sentence(clauses[0])
    summary += f", where {phrases.listed(clauses[1:], 2)}." if clauses[1:] else "."
    advice, ranks = _advice(first, list(sides)), wording.odd_ones(sides.values())
    is_uneven = any(call.is_uneven for call in calls.values())
    if (is_uneven or len(sides) == 1) and (misfits := _misfits(calls)):
        sender, receiver = misfits[0]
        sent, expected = calls[sender].passes_to(calls[receiver])
        summary += (
            f" Rank {sender} sends {sent} values to rank {receiver}, which expects {expected}."
        )
        advice = "Exchange the sizes first, and size each rank's output by what the others send."
        involved = Counter(rank for pair in misfits for rank in pair)
        ranks = sorted(rank for rank, n in involved.items() if n == max(involved.values()))
    return Finding(
        Kind.COLLECTIVE_MISMATCH,
        Severity.ERROR,
        summary=summary,
        advice=advice,
        step=step,
        ranks=tuple(ranks),
        evidence={
            "group": list(position.members),
            "seq": position.seq,
            "calls": [calls[ranks[0]].to_json() | {"ranks": ranks} for ranks in told.values()],
            "details": [
                f"This is {noun} {position.seq} {among} {phrases.ranks(position.members)}."
            ],
        },
    )


def _side(call: Call) -> tuple[object, ...]:
    """Equal on the ranks that agree."""
    op, size, dtype, options = call.signature
    if isinstance(call.sends, int) and isinstance(call.receives, int):
        size, dtype = (call.sends, call.receives), call.dtype
    return op, size, dtype, options


def _advice(call: Call, signatures: list[tuple[object, ...]]) -> str:
    ops, sizes, dtypes, _ = map(set, zip(*signatures, strict=True))
    is_vague = any(str(op).startswith("another ") for op in ops)
    if len({str(op).removeprefix("another ") for op in ops}) > 1 and not call.is_transfer:
        return SAME_ORDER
    if len(sizes) == len(dtypes) == 1 and not is_vague:
        return "Give every rank the same reduction and the same source or destination rank."
    if call.is_transfer:
        return "Give the receiver a buffer of the sender's shape and dtype; send the shape first."
    return (
        "Give every rank a tensor of the same size and dtype: pad it, or gather the sizes first. "
        "If they should be equal already, a rank has skipped a collective."
    )
