"""A rank that the others wait for, step after step."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median_low

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import group_by
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Step
from tracker.detectors.base import Detector, FindingKind
from tracker.runners.probe.instruments.timing.gpu_timeline import DATA, WAITING

STRAGGLER = FindingKind(
    "straggler",
    meaning="One rank is slower than the others, and they wait for it at every step.",
    remedy="Speed up the phase that it names, on that rank.",
)

WARM_UP_STEPS = 2
WINDOW, LATE_IN_WINDOW = 10, 8
MIN_DELAY_S = 0.05
MIN_SHARE = 0.3  # of the step
RECOVERED_STEPS = 50
MAX_STEPS_OPEN = 32  # a GPU's times come with a later step, and not the same one on every rank

_CPU, _QUEUED = WAITING + 1, WAITING + 2
_ADVICE_BY_PHASE = {  # in the order of a step's `spent`
    "data loading": "Give it faster storage, a local copy of its data or more DataLoader workers.",
    "the forward pass or the script's own code": "Look for work that only it does at every step, "
    "for larger inputs, or a slower processor.",
    "the backward pass": "Look for hooks that only it runs, or for a slower processor.",
    "the optimizer": "Look for more optimizer state than the others have, or for a slow hook.",
}
_SLOW_GPU = (
    "The time was measured on its GPU: check that one's clocks, temperature and other processes "
    "with `nvidia-smi`."
)


@dataclass(frozen=True)
class _Delay:
    step: int
    seconds: float
    phase: int
    step_seconds: float


@dataclass
class _Delays:
    """One rank's delays."""

    window: deque[_Delay | None] = field(default_factory=lambda: deque(maxlen=WINDOW))
    first_step: int | None = None  # once it is a straggler
    steps: int = 0
    lost: float = 0.0
    spent: float = 0.0
    phases: Counter[int] = field(default_factory=Counter)
    on_time: int = 0

    def add(self, delay: _Delay | None) -> None:
        self.window.append(delay)
        self.on_time = 0 if delay else self.on_time + 1
        delays = [delay] if delay else []
        if self.first_step is None:
            delays = [one for one in self.window if one]
            if len(delays) < LATE_IN_WINDOW:
                return
            self.first_step = delays[0].step
        for one in delays:
            self.steps += 1
            self.lost += one.seconds
            self.spent += one.step_seconds
            self.phases[one.phase] += 1


class Straggler(Detector):
    """Steps take equally long on every rank, so it compares the time spent outside waits."""

    KINDS = (STRAGGLER,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._history: dict[int, _Delays] = {}
        self._workloads: dict[int, tuple[object, int]] = {}
        self._on_gpu: dict[int, dict[int, list[int]]] = {}  # by step and rank: milliseconds

    def see_step(self, step: AlignedStep) -> None:
        if step.number <= WARM_UP_STEPS:
            return
        ranks = step.ranks
        # The host of an accelerator runs ahead, and waits wherever the script next reads a value.
        if all(self._is_on(rank, "cpu") for rank in ranks):
            timed = {rank: one.event.spent for rank, one in ranks.items() if one.event.spent}
            self._judge(step, step.number, timed)
            return
        for rank, one in ranks.items():
            for number, *spent in one.event.device_spent:
                if number > WARM_UP_STEPS:
                    self._on_gpu.setdefault(number, {})[rank] = [*spent, 0, 0]
        for number, timed in sorted(self._on_gpu.items()):
            if len(timed) == len(ranks):
                self._judge(step, number, timed)
            if len(timed) >= len(ranks) or number < step.number - MAX_STEPS_OPEN:
                del self._on_gpu[number]

    def _judge(self, step: AlignedStep, number: int, timed: dict[int, list[int]]) -> None:
        spent = {r: [ms / 1000 for ms in parts] for r, parts in timed.items() if r in step.ranks}
        delays = self._delays(step, number, spent) if len(spent) > 1 else {}
        for rank in delays.keys() | self._history.keys():
            self._history.setdefault(rank, _Delays()).add(delays.get(rank))

    def _delays(
        self, step: AlignedStep, number: int, spent: dict[int, list[float]]
    ) -> dict[int, _Delay]:
        by_speed = sorted(spent, key=lambda rank: (sum(spent[rank][:WAITING]), rank))
        delays = {}
        for peers in group_by(by_speed, lambda rank: self._workload(step.ranks[rank])).values():
            # Slow ranks may be the majority, as when all of one host's share a slow disk.
            usual = spent[peers[(len(peers) - 1) // 4] if len(peers) > 1 else by_speed[0]]
            for rank in peers:
                on_host = self._is_on(rank, "cpu")
                if delay := _delay(number, spent[rank], usual, on_host, len(peers) > 1):
                    delays[rank] = delay
        return delays

    def _is_on(self, rank: int, devices: str | tuple[str, ...]) -> bool:
        return (self.attempt.ranks[rank].device or "cpu").startswith(devices)

    def not_checked(self) -> Iterator[str]:
        ranks = self.attempt.ranks
        if len(ranks) > 1 and not all(self._is_on(rank, ("cpu", "cuda")) for rank in ranks):
            yield "stragglers, since time is measured only on CPUs and CUDA devices."

    def _workload(self, step: Step) -> int:
        """Equal for ranks that do the same work."""
        if self._workloads.get(step.rank, (None,))[0] is not step.table:
            self._workloads[step.rank] = step.table, hash(tuple(step.table.positions))
        return self._workloads[step.rank][1] + (step.loss is None)

    def findings(self, now: float) -> Iterator[Finding]:
        slow = {r: one for r, one in self._history.items() if one.first_step is not None}
        if not slow:
            return
        worst = max(slow.values(), key=lambda delays: delays.lost)
        index = max(sorted(worst.phases), key=worst.phases.__getitem__)
        phase, advice = list(_ADVICE_BY_PHASE.items())[index]
        if index != DATA and not any(self._is_on(rank, "cpu") for rank in slow):
            advice = f"{_SLOW_GPU} {advice}"
        seconds = median_low(delays.lost / delays.steps for delays in slow.values())
        share = worst.lost / worst.spent
        spend = f"{phrases.sentence(phrases.ranks(slow))} spend{'s' * (len(slow) == 1)}"
        cost = f"{phrases.duration(worst.lost)} over {phrases.count(worst.steps, 'step')}"
        yield Finding(
            STRAGGLER.name,
            Severity.WARNING,
            summary=f"{spend} {phrases.duration(seconds)} more per step in {phase} than the other "
            f"ranks. They wait for {share:.0%} of each step.",
            advice=advice,
            step=min(delays.first_step or 0 for delays in slow.values()),
            ranks=tuple(sorted(slow)),
            evidence={
                "phase": phase,
                "seconds": round(seconds, 3),
                "share": round(share, 3),
                "steps": worst.steps,
                "details": [f"That has cost {cost}."],
            },
            resolved=all(delays.on_time >= RECOVERED_STEPS for delays in slow.values()),
        )


def _delay(
    step: int, spent: list[float], usual: list[float], on_host: bool, same_work: bool
) -> _Delay | None:
    excess = [own - other for own, other in zip(spent, usual, strict=True)]
    phase = max(range(WAITING), key=excess.__getitem__)
    # It is late by as much as the other waited; a wait in C++ hides, but never as data loading.
    late = max(excess[DATA], min(sum(excess[:WAITING]), -excess[WAITING]))
    # Which rank has to share a core on a crowded machine is chance.
    unexcused, whole = late - spent[_QUEUED], sum(spent[:_CPU])
    # The stages of a pipeline compute, and load data, for different times by design.
    by_design = not same_work and (not on_host or excess[_CPU] > unexcused / 10)
    if by_design or unexcused < max(MIN_DELAY_S, MIN_SHARE * whole):
        return None
    return _Delay(step, late, phase, whole)
