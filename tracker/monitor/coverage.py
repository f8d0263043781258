"""What the logs lack. It is listed as not checked, and must not be mistaken for a fault."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Attempt, Process
from tracker.analysis.steps import Step
from tracker.detectors.base import Detector
from tracker.detectors.catalogue import KINDS
from tracker.runners.probe import events

_BUDGETS = {
    "time": "the time budget",
    "disk": "the disk budget",
    "size_cap": "the data folder's size cap",
}


class RecordingGaps(Detector):
    EVENTS = (
        events.GapEvent,
        events.InstrumentFailedEvent,
        events.SwitchedOffEvent,
        events.CapturedEvent,
        events.ThinnedEvent,
        events.WarningEvent,
    )
    WHOLE_ATTEMPT = True

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._lost: Counter[int | None] = Counter()
        self._failed: dict[str, dict[int | None, str]] = defaultdict(dict)
        self._off: set[str] = set()
        self._captured: list[int] = []
        self._thinned: dict[tuple[str, str], tuple[int, int]] = {}  # first step, widest stride
        self._without_kernel: set[str] = set()
        self._warnings: list[str] = []

    def see_event(self, process: Process, event: events.Event) -> None:
        match event:
            case events.GapEvent():
                self._lost[process.rank] += event.events
            case events.InstrumentFailedEvent():
                self._failed[event.instrument].setdefault(process.rank, event.reason)
            case events.SwitchedOffEvent():
                self._off.update(event.instruments)
            case events.CapturedEvent():
                self._captured.append(event.step)
            case events.ThinnedEvent() if event.every > 1:
                key = event.what, event.reason
                first, every = self._thinned.get(key, (event.step, 1))
                self._thinned[key] = min(first, event.step), max(every, event.every)
                if event.without_kernel:
                    self._without_kernel.add(event.without_kernel)
            case events.WarningEvent() if event.message not in self._warnings:
                self._warnings.append(event.message)

    def not_checked(self) -> Iterator[str]:
        attempt = self.attempt
        missing = set(range(attempt.world_size)) - attempt.ranks.keys()
        if attempt.ranks and missing:
            yield f"{phrases.ranks(missing)}, from which nothing was recorded."
        idle = [
            rank
            for rank, process in attempt.ranks.items()
            if not (process.steps or process.is_inference)
        ]
        if idle and any(process.steps > 1 for process in attempt.ranks.values()):
            yield f"the weights of {phrases.ranks(idle)}, where no optimizer has stepped."
        if attempt.is_mixed:
            yield (
                f"anything in attempt {attempt.number}: several nodes gave the same rank. Give "
                "each job its own `tracker run` and --id."
            )
        if gone := sorted({node.host for node in attempt.nodes if node.has_vanished}):
            yield f"the last moments of {phrases.listed(gone)}, whose logs stopped arriving."
        yield from self._warnings
        if self._lost:
            lost = phrases.count(self._lost.total(), "event")
            yield f"{lost} that {_who(self._lost)} could not write."
        for instrument, reasons in sorted(self._failed.items()):
            failure = f"it failed on {_who(reasons)} ({min(reasons.values())})"
            yield f"what the {instrument} instrument records: {failure}."
        if self._off:
            yield f"what is switched off: {', '.join(sorted(self._off))}."
        if self._captured:
            first = phrases.step(min(self._captured))
            yield f"steps replayed from a CUDA graph, from step {first} on."
        for (what, reason), (step, every) in sorted(self._thinned.items()):
            first = phrases.step(step)
            if what == "frozen":
                yield f"frozen parameters from step {first} on, except at one step in {every}."
                continue
            if reason == "length":
                yield (
                    f"each parameter from step {first} on, except at as few as one step in "
                    f"{every}, since the run is long. Each step has a digest of all the weights."
                )
                continue
            why = min(self._without_kernel, default="") if reason == "time" else ""
            kept = "weights were measured" if what == "measures" else "each parameter was recorded"
            yield (
                f"some steps from step {first} on: {kept} at as few as one step in {every}, to "
                f"keep within {_BUDGETS.get(reason, reason)}."
                + (f" The Triton kernel was not used: {why}." if why else "")
            )


def _who(ranks: Iterable[int | None]) -> str:
    known = [rank for rank in ranks if rank is not None]
    return phrases.ranks(known) if known else "a process that is not a rank"


@dataclass
class _Hole:
    rank: int
    after: int  # the last step before it, or -1
    before: float = math.inf  # the first one after it

    def could_cause(self, finding: Finding) -> bool:
        needs_all = KINDS[finding.kind].needs_all
        if needs_all == "events":
            return finding.step is None or self.after <= finding.step
        if needs_all is None or self.before == self.after + 1:
            return False
        is_uncertain = finding.severity is Severity.WARNING
        return is_uncertain or self.after < (finding.step or 0) <= self.before


class Damage:
    """Where the logs of one attempt's ranks are damaged."""

    def __init__(self) -> None:
        self._holes: list[_Hole] = []
        self._open: dict[int, _Hole] = {}  # by rank: those that no step has followed yet

    def see(self, rank: int, last: Step | None) -> None:
        if rank not in self._open:
            self._open[rank] = _Hole(rank, last.number if last else -1)
            self._holes.append(self._open[rank])

    def see_step(self, step: Step) -> None:
        if self._open and (hole := self._open.pop(step.rank, None)):
            hole.before = step.number

    def downgrade(self, finding: Finding) -> Finding:
        """Makes it an `info` if the damage could have caused it."""
        hole = next((hole for hole in self._holes if hole.could_cause(finding)), None)
        if hole is None or not finding.is_alarm:
            return finding
        where = f"after step {phrases.step(hole.after)}" if hole.after > 0 else "near its start"
        doubt = f"This is not certain: the log of rank {hole.rank} is damaged {where}."
        return replace(finding, severity=Severity.INFO, summary=f"{finding.summary} {doubt}")
