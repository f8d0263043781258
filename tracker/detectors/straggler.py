"""A rank that the others wait for, step after step."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median_low

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import group_by
from tracker.analysis.state import AlignedStep, Attempt
from tracker.analysis.steps import Step
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.runners.probe.instruments.timing.spent import DATA, WAITING

STRAGGLER = FindingKind(
    "straggler",
    meaning="One rank is slower than the others, and they wait for it at every step.",
    remedy="Speed up the phase that it names, on that rank.",
)

WARM_UP_STEPS = 2
# A long delay needs few steps. Shares are of the step.
WINDOW, LATE_IN_WINDOW = 10, 8
LONG_DELAY_S, LONG_SHARE = 0.05, 0.3
# A short one needs many. A rank that takes 10% longer makes the others wait for 9% of the step.
SHORT_DELAY_S, SHORT_SHARE, MEAN_SHARE = 0.003, 0.05, 0.08
LONG_WORK_S = 0.1
# The log of how much likelier such a step is, or one on time, for a straggler that is late in 85%
# of its steps than for a rank that is slower than the median by chance.
FOR, AGAINST = math.log(0.85 / 0.5), math.log(0.15 / 0.5)
ODDS = 1000  # against chance, over all of the ranks' steps so far
RECOVERED_STEPS = 50
MAX_STEPS_OPEN = 32  # a GPU's times come with a later step, and not the same one on every rank

_CPU, _QUEUED, _QUEUED_AT_WORK = range(WAITING + 1, WAITING + 4)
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
class _Cost:
    """Of a rank's delays since some step."""

    first_step: int
    steps: int = 0
    lost: float = 0.0
    spent: float = 0.0
    phases: Counter[int] = field(default_factory=Counter)

    def add(self, delay: _Delay) -> None:
        self.steps += 1
        self.lost += delay.seconds
        self.spent += delay.step_seconds
        self.phases[delay.phase] += 1


@dataclass
class _Delays:
    """One rank's delays."""

    window: deque[_Delay | None] = field(default_factory=lambda: deque(maxlen=WINDOW))  # long ones
    evidence: float = 0.0  # a CUSUM of `FOR` and `AGAINST`
    suspected: _Cost | None = None  # since that was last 0
    cost: _Cost | None = None  # once it is a straggler
    on_time: int = 0

    def add(self, long: _Delay | None, short: _Delay | None, enough: float) -> None:
        delay = long or short
        self.evidence = min(enough, max(0.0, self.evidence + (FOR if delay else AGAINST)))
        if self.cost:
            # Any rank is a little late now and then.
            self.on_time = 0 if long or self.evidence == enough else self.on_time + 1
            if delay and self.on_time < RECOVERED_STEPS:
                self.cost.add(delay)
            return
        self.window.append(long)
        if delay:
            self.suspected = self.suspected or _Cost(delay.step)
            self.suspected.add(delay)
        elif not self.evidence:
            self.suspected = None
        if long and len(delays := [one for one in self.window if one]) >= LATE_IN_WINDOW:
            self.cost = _Cost(delays[0].step)
            for one in delays:
                self.cost.add(one)
        elif self.evidence == enough and (so_far := self.suspected):
            self.cost = so_far if so_far.lost >= MEAN_SHARE * so_far.spent else None


class Straggler(TopologyDetector):
    """Steps take equally long on every rank, so it compares the time spent outside waits."""

    KINDS = (STRAGGLER,)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._history: dict[int, _Delays] = {}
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
        enough = math.log(ODDS * number * len(step.ranks))
        for rank in delays.keys() | self._history.keys():
            if rank not in self._history:
                self._history[rank] = _Delays()
            self._history[rank].add(*delays.get(rank, (None, None)), enough)

    def _delays(
        self, step: AlignedStep, number: int, spent: dict[int, list[float]]
    ) -> dict[int, tuple[_Delay | None, _Delay | None]]:
        """Each late rank's long delay and its short one."""
        by_speed = sorted(spent, key=lambda rank: (_work(spent[rank]), rank))
        delays = {}
        for peers in group_by(by_speed, lambda rank: self._workload(step.ranks[rank])).values():
            # Slow ranks may be the majority, as when all of one host's share a slow disk.
            usual = spent[peers[(len(peers) - 1) // 4] if len(peers) > 1 else by_speed[0]]
            middle = (len(peers) - 1) // 2
            for place, rank in enumerate(peers):
                own, on_host, same_work = spent[rank], self._is_on(rank, "cpu"), len(peers) > 1
                long = _long_delay(number, own, usual, on_host, same_work)
                short = None
                # A pipeline's stages may have equal names for their parameters, and unequal work.
                if place > middle and peers[middle] not in self.topology.traffic.pipeline(rank):
                    short = _short_delay(number, own, spent[peers[middle]])
                if long or short:
                    delays[rank] = long, short
        return delays

    def _is_on(self, rank: int, devices: str | tuple[str, ...]) -> bool:
        return (self.attempt.ranks[rank].device or "cpu").startswith(devices)

    def not_checked(self) -> Iterator[str]:
        ranks = self.attempt.ranks
        if len(ranks) > 1 and not all(self._is_on(rank, ("cpu", "cuda")) for rank in ranks):
            yield "stragglers, since time is measured only on CPUs and CUDA devices."

    def _workload(self, step: Step) -> int:
        """Equal for ranks that do the same work."""
        return step.table.common.order + (step.loss is None)

    def findings(self, now: float) -> Iterator[Finding]:
        slow = {rank: one.cost for rank, one in self._history.items() if one.cost}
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
            step=min(delays.first_step for delays in slow.values()),
            ranks=tuple(sorted(slow)),
            evidence={
                "phase": phase,
                "seconds": round(seconds, 3),
                "share": round(share, 3),
                "steps": worst.steps,
                "details": [f"That has cost {cost}."],
            },
            resolved=all(self._history[rank].on_time >= RECOVERED_STEPS for rank in slow),
        )


def _work(spent: list[float]) -> float:
    return sum(spent[:WAITING]) - sum(spent[_QUEUED_AT_WORK:])


def _excess(spent: list[float], usual: list[float]) -> tuple[list[float], int, float]:
    """By each part of a step; the phase with the most; and by how much that made the rank late."""
    excess = [own - other for own, other in zip(spent, usual, strict=False)]
    phase = max(range(WAITING), key=excess.__getitem__)
    # It is late by as much as the other waited; a wait in C++ hides, but never as data loading.
    return excess, phase, min(sum(excess[:WAITING]), -excess[WAITING])


def _long_delay(
    step: int, spent: list[float], usual: list[float], on_host: bool, same_work: bool
) -> _Delay | None:
    excess, phase, late = _excess(spent, usual)
    late = max(excess[DATA], late)
    # Which rank has to share a core on a crowded machine is chance.
    unexcused, whole = late - spent[_QUEUED], sum(spent[:_CPU])
    # The stages of a pipeline compute, and load data, for different times by design.
    by_design = not same_work and (not on_host or excess[_CPU] > unexcused / 10)
    if by_design or unexcused < max(LONG_DELAY_S, LONG_SHARE * whole):
        return None
    return _Delay(step, late, phase, whole)


def _short_delay(step: int, spent: list[float], usual: list[float]) -> _Delay | None:
    excess, phase, late = _excess(spent, usual)
    # Where it is known, both ranks are taken as they would have been with a core of their own.
    queued = excess[_QUEUED_AT_WORK] if len(excess) > _QUEUED_AT_WORK else spent[_QUEUED]
    late, whole = max(excess[DATA] - spent[_QUEUED], late - queued), sum(spent[:_CPU])
    # So are the step and the other's wait, where there is work enough for that to be exact.
    if len(excess) > _QUEUED_AT_WORK and _work(spent) >= LONG_WORK_S:
        both = spent[_QUEUED] + usual[_QUEUED]
        late = min(_work(spent) - _work(usual), usual[WAITING], both - excess[WAITING])
        late, whole = max(excess[DATA] - spent[_QUEUED], late), max(_work(spent), whole - both)
    is_late = late >= max(SHORT_DELAY_S, SHORT_SHARE * whole)
    return _Delay(step, late, phase, whole) if is_late else None
