"""Reads from a run's logs what a comparison needs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from tracker.analysis.assessment import Status
from tracker.analysis.description import Description
from tracker.analysis.findings import Finding
from tracker.analysis.steps import Step, Table
from tracker.logs.folder import RunFolder
from tracker.logs.reader import all_events
from tracker.monitor import Assessor
from tracker.runners.probe.events import Event

_DENSE_BITS = 10  # a curve has every step up to 1,024, then 512 steps to each doubling
_CURVE_FIELDS = ("step", "loss", "backwards", "overflow", "lr")


@dataclass
class RankLog:
    header: Event
    device: str | None = None
    last_step: int = 0
    sketched: dict[int, Step] = field(default_factory=dict)  # by number, from 0
    curve: dict[int, Event] = field(default_factory=dict)  # a few fields of nearly every step
    optimizers: dict[int, str] = field(default_factory=dict)  # their classes
    outputs: list[Event] = field(default_factory=list)
    _table: Table = field(default_factory=Table)
    _settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)

    def add(self, event: Event) -> None:
        match event["type"]:
            case "parameters":
                self._table, self.device = Table.from_event(event), event.get("device")
            case "settings":
                self._settings = self._settings | {event["optimizer"]: event["groups"]}
                self.optimizers[event["optimizer"]] = event["kind"]
            case "outputs":
                self.outputs.append(event)
            case "baseline" | "step":
                self._add_step(Step(self.header["rank"], event, self._table, self._settings))

    def _add_step(self, step: Step) -> None:
        number, event = step.number, step.event
        self.last_step = max(self.last_step, number)
        if "weight_sketches" in event:
            self.sketched[number] = step
        if number and number % (1 << max(0, number.bit_length() - _DENSE_BITS)) == 0:
            self.curve[number] = {key: event[key] for key in _CURVE_FIELDS if key in event}


@dataclass(frozen=True)
class Recording:
    """The first attempt that trained, since later ones start from a checkpoint."""

    id: str
    description: Description
    ranks: dict[int, RankLog]  # in order
    attempt: int
    attempts: int
    status: Status
    findings: tuple[Finding, ...]

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        # First, so that a run that is seen to have ended is read to its end.
        run = Assessor().assess(folder)
        attempts: dict[int, dict[int, RankLog]] = {}
        for log in folder.logs():
            events = all_events(log)
            header = next(events, {})
            if header.get("role") == "rank":
                rank = attempts.setdefault(header["attempt"], {})[header["rank"]] = RankLog(header)
                for event in events:
                    rank.add(event)
        first = min(attempts, key=lambda n: (_emptiness(attempts[n].values()), n), default=0)
        ranks = dict(sorted(attempts.get(first, {}).items()))
        return cls(
            folder.id, run.description, ranks, first, len(attempts), run.status, run.findings
        )

    @property
    def name(self) -> str:
        return self.description.name or self.id

    @property
    def world_size(self) -> int:
        return max((rank.header["world_size"] for rank in self.ranks.values()), default=0)

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.ranks]

    @property
    def steps(self) -> int:
        return max((rank.last_step for rank in self.ranks.values()), default=0)

    @property
    def fewest_steps(self) -> int:
        """Of a rank that trains."""
        return min((rank.last_step for rank in self.ranks.values() if rank.last_step), default=0)

    @property
    def sketched_steps(self) -> set[int]:
        """Those that every rank that trains has sketched."""
        steps = [set(rank.sketched) for rank in self.ranks.values() if rank.sketched]
        return set.intersection(*steps) if steps else set()

    @property
    def has_gradients(self) -> bool:
        steps = (step for rank in self.ranks.values() for step in rank.sketched.values())
        return any("gradient_sketches" in step.event for step in steps)

    def at(self, step: int) -> list[Step]:
        """Each rank's record of a sketched step."""
        return [rank.sketched[step] for rank in self.ranks.values() if step in rank.sketched]

    def curve(self, key: str, step: int) -> list[float]:
        """Each rank's value, of those that have one."""
        events = (rank.curve.get(step, {}) for rank in self.ranks.values())
        return [float(event[key]) for event in events if key in event]

    @property
    def curve_steps(self) -> list[int]:
        return sorted({step for rank in self.ranks.values() for step in rank.curve})


def _emptiness(ranks: Iterable[RankLog]) -> int:
    return min(0 if rank.last_step else 1 if rank.outputs else 2 for rank in ranks)
