"""Collects what the probe and the supervisor say that they could not record."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector
from tracker.runners.probe.events import Event

_BUDGETS = {
    "time": "the budget of time",
    "disk": "the budget of disk",
    "size_cap": "the data folder's size cap",
}


class Gaps(Detector):
    EVENTS = ("gap", "instrument_failed", "switched_off", "captured", "thinned", "warning")

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._lost: Counter[int | None] = Counter()
        self._failed: dict[str, dict[int | None, str]] = defaultdict(dict)
        self._off: set[str] = set()
        self._captured: list[int] = []
        self._thinned: dict[tuple[str, str], tuple[int, int]] = {}  # first step, widest stride
        self._without_kernel: set[str] = set()
        self._warnings: list[str] = []

    def see_event(self, process: Process, event: Event) -> None:
        match event["type"]:
            case "gap":
                self._lost[process.rank] += event["events"]
            case "instrument_failed":
                self._failed[event["instrument"]].setdefault(process.rank, event["reason"])
            case "switched_off":
                self._off.update(event["instruments"])
            case "captured":
                self._captured.append(event["step"])
            case "thinned" if event["every"] > 1:
                key, step = (event["what"], event["reason"]), event["step"]
                first, every = self._thinned.get(key, (step, 1))
                self._thinned[key] = min(first, step), max(every, event["every"])
                if "without_kernel" in event:
                    self._without_kernel.add(event["without_kernel"])
            case "warning" if event["message"] not in self._warnings:
                self._warnings.append(event["message"])

    def not_checked(self) -> Iterator[str]:
        attempt = self.attempt
        missing = set(range(attempt.world_size)) - attempt.ranks.keys()
        if attempt.ranks and missing:
            yield f"{phrases.ranks(missing)}, from which nothing was recorded."
        idle = [rank for rank, process in attempt.ranks.items() if not process.steps]
        if idle and any(process.steps > 1 for process in attempt.ranks.values()):
            yield f"the weights of {phrases.ranks(idle)}, where no optimizer has stepped."
        if attempt.is_mixed:
            yield (
                f"anything in attempt {attempt.number}: several nodes gave the same rank. Give "
                "each job its own `tracker run` and --id."
            )
        if gone := sorted({node.host for node in attempt.nodes if node.has_vanished}):
            yield f"the last moments of {phrases.listed(gone)}, from which nothing more has come."
        yield from self._warnings
        if self._lost:
            events = phrases.count(self._lost.total(), "event")
            yield f"{events} that {_who(self._lost)} could not write."
        for instrument, reasons in sorted(self._failed.items()):
            reason = min(reasons.values())
            yield f"the {instrument} instrument's part: it failed on {_who(reasons)} ({reason})."
        if self._off:
            yield f"what is switched off: {', '.join(sorted(self._off))}."
        if self._captured:
            first = phrases.step(min(self._captured))
            yield f"steps replayed from a CUDA graph, from step {first} on."
        for (what, reason), (step, every) in sorted(self._thinned.items()):
            first = phrases.step(step)
            if what == "frozen":
                yield f"frozen parameters from step {first} on, but for one step in {every}."
                continue
            why = min(self._without_kernel, default="") if reason == "time" else ""
            kept = "weights were measured" if what == "measures" else "each parameter was recorded"
            yield (
                f"some steps from step {first} on: {kept} at as few as one step in {every}, to "
                f"keep within {_BUDGETS.get(reason, reason)}."
                + (f" The Triton kernel was not used: {why}." if why else "")
            )


def _who(ranks: Counter[int | None] | dict[int | None, str]) -> str:
    known = [rank for rank in ranks if rank is not None]
    return phrases.ranks(known) if known else "a process that is no rank"
