"""Memory that grows with the steps.

While it grows, a buffer that will level off looks like a leak, unless it shows a bound. So it is an
alarm only once little is left, once a cause is seen, or if it still grows at the job's end.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector
from tracker.detectors.memory_growth.holders import Holder, Holders
from tracker.detectors.memory_growth.kind import MEMORY_GROWTH
from tracker.detectors.memory_growth.trend import MAX_SAMPLES, Growth, Series
from tracker.runners.probe.events import Event, MemoryEvent
from tracker.runners.probe.instruments.memory import WATCHED_LOSSES

# Growth matters if memory runs out within this many times the steps so far,
HORIZON = 10
# or within a day. Less than this for each step is what a script's own records take.
HORIZON_S, MIN_BYTES_PER_STEP = 86_400, 32 << 10
LITTLE_LEFT = 0.5  # of what it has grown by
LARGER_BATCHES = 1.5  # times

_LOOK_FOR = (
    "Look for a list, dict or cache that gains tensors at every step, a running total of losses, "
    "and hooks that are registered again and again. Keep numbers, from `.item()`: even small "
    "detached tensors can pin much memory."
)
_PLACES = {  # by the event's field: what grows, and the advice
    "host": ("host memory", _LOOK_FOR),
    "workers": (
        "the memory of the DataLoader's workers",
        "Look for a cache in the dataset that has no bound, and for files that it leaves open.",
    ),
    "device": ("GPU memory", _LOOK_FOR),
}


@dataclass
class _Rank:
    series: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    holders: Holders = field(default_factory=Holders)
    last: MemoryEvent | None = None
    host_free: tuple[int, int] | None = None  # the step at which it was read, and the bytes
    step_seconds: float = 0.0
    batches: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_SAMPLES))  # their values

    def add(self, event: MemoryEvent) -> None:
        for place in _PLACES:
            if (used := getattr(event, place)) is not None:
                self.series[place].add(event.step, used)
        if self.last and event.step > self.last.step:
            self.step_seconds = (event.time - self.last.time) / (event.step - self.last.step)
        if event.host_free is not None:
            self.host_free = event.step, event.host_free
        if event.batch_values:
            self.batches.append(event.batch_values)
        self.holders.add(event)
        self.last = event

    def growth(self, place: str) -> Growth | None:
        return self.series[place].growth

    @property
    def has_larger_batches(self) -> bool:
        sizes, some = list(self.batches), max(1, len(self.batches) // 4)
        return sum(sizes[-some:]) > LARGER_BATCHES * sum(sizes[:some])


@dataclass(frozen=True)
class _Forecast:
    rank: int
    growth: Growth
    steps_left: float  # infinite where the limit is not known
    holder: Holder | None

    @property
    def steps_to_fill(self) -> float | None:
        """Of a buffer that has a bound."""
        return self.holder.steps_to_fill if self.holder else None


class MemoryGrowth(Detector):
    KINDS = (MEMORY_GROWTH,)
    EVENTS = (MemoryEvent,)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._ranks: dict[int, _Rank] = defaultdict(_Rank)

    def see_event(self, process: Process, event: Event) -> None:
        assert isinstance(event, MemoryEvent)
        if process.rank is not None:
            self._ranks[process.rank].add(event)

    def findings(self, now: float) -> Iterator[Finding]:
        forecasts = {
            place: list(filter(self._matters, self._forecasts(place))) for place in _PLACES
        }
        # A graph that is kept has its tensors on the GPU and its nodes on the host.
        on_device = {one.rank for one in forecasts["device"]}
        soonest = min((one.steps_left for one in forecasts["device"]), default=0)
        forecasts["host"] = [
            one
            for one in forecasts["host"]
            if one.rank not in on_device or one.steps_left < soonest
        ]
        return (self._finding(place, own) for place, own in forecasts.items() if own)

    def _forecasts(self, place: str) -> Iterator[_Forecast]:
        growing = {r: found for r, own in self._ranks.items() if (found := own.growth(place))}
        on_host: dict[str, float] = defaultdict(float)
        for rank, own in self._ranks.items() if growing and place != "device" else ():
            for growth in filter(None, map(own.growth, ("host", "workers"))):
                on_host[self.attempt.ranks[rank].host] += growth.per_step
        for rank, growth in sorted(growing.items()):
            own, left = self._ranks[rank], float("inf")
            per_step = on_host.get(self.attempt.ranks[rank].host, growth.per_step)
            if place == "device" and own.last and own.last.device_free is not None:
                left = own.last.device_free / per_step
            elif place != "device" and own.host_free:
                left = own.host_free[1] / per_step - (growth.last_step - own.host_free[0])
            yield _Forecast(rank, growth, max(0, left), own.holders.of(place, growth))

    def _matters(self, forecast: _Forecast) -> bool:
        if forecast.steps_to_fill is not None and forecast.steps_to_fill < forecast.steps_left:
            return False
        growth, seconds = forecast.growth, self._ranks[forecast.rank].step_seconds
        is_fast = growth.per_step >= MIN_BYTES_PER_STEP
        is_today = is_fast and forecast.steps_left * seconds <= HORIZON_S
        return is_today or forecast.steps_left <= HORIZON * growth.last_step

    def _finding(self, place: str, forecasts: list[_Forecast]) -> Finding:
        worst = min(forecasts, key=lambda one: one.steps_left)
        own, growth, (what, advice) = self._ranks[worst.rank], worst.growth, _PLACES[place]
        ranks = tuple(one.rank for one in forecasts)
        first = min(one.growth.first_step for one in forecasts)
        # The forecast is no more exact than this.
        end = growth.last_step + int(float(f"{worst.steps_left:.2g}"))
        keeps_losses = place != "workers" and own.last and own.last.kept_losses == WATCHED_LOSSES
        is_close = worst.steps_left <= LITTLE_LEFT * (growth.last_step - growth.first_step)
        doubt = _doubt(place, own, worst)
        is_alarm = is_close or ((keeps_losses or self.attempt.over) and not doubt)
        details = []
        if worst.holder and worst.holder.name:
            details.append(f"`{worst.holder.name}` grows with it.")
        if keeps_losses:
            details.append("The script still holds the loss tensors of earlier steps.")
        if doubt or not (keeps_losses or self.attempt.over):
            details.append(doubt or "If a buffer is filling, this is withdrawn once it levels off.")
        where = f" on {phrases.ranks(ranks)}" if self.attempt.world_size > 1 else ""
        return Finding(
            MEMORY_GROWTH.name,
            Severity.WARNING if is_alarm else Severity.INFO,
            summary=f"{phrases.sentence(what)}{where} has grown by {phrases.size(growth.per_step)} "
            f"a step since step {phrases.step(first)}, {phrases.size(growth.bytes)} in all. At "
            f"this rate it runs out near step {phrases.step(end)}.",
            advice=advice,
            step=first,
            ranks=ranks,
            evidence={
                "memory": place,
                "bytes_per_step": round(growth.per_step),
                "bytes": growth.bytes,
                "runs_out_at": self.attempt.job_step(end),
                "details": details,
            },
            key=place,
        )


def _doubt(place: str, own: _Rank, forecast: _Forecast) -> str | None:
    """Why it may be no leak."""
    growth, batches = forecast.growth, own.last.batch_number if own.last else None
    if forecast.steps_to_fill is not None:
        return "It is a buffer with a bound, which may be too large to fit."
    if own.has_larger_batches:
        return "Its batches have grown too, which may explain it."
    if place == "workers" and (batches or 0) > growth.last_step - growth.first_step:
        return "That is within one epoch, so it may be a cache of the dataset."
    return None
