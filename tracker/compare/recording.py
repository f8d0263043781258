"""Reads from a run's logs what a comparison needs, and in which precision it computed."""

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
from tracker.runners.probe import events
from tracker.runners.probe.events import StepEvent

_DENSE_BITS = 10  # a curve has every step up to 1,024, then 512 steps to each doubling
# Per dtype: its unit roundoff, and how far correct gradients may be apart on equal weights.
_DTYPES = {
    "float32": (2.0**-24, 2e-4),
    "tfloat32": (2.0**-11, 0.02),
    "float16": (2.0**-11, 0.02),
    "bfloat16": (2.0**-8, 0.06),
}
SKETCH_ERROR = 2e-6  # of a sketch itself, which is summed and stored in float32


@dataclass
class RankLog:
    writer: events.ProcessEvent
    device: str | None = None
    last_step: int = 0
    sketched: dict[int, Step] = field(default_factory=dict)  # by number, from 0
    curve: dict[int, StepEvent] = field(default_factory=dict)  # a few fields of nearly every step
    optimizers: dict[int, str] = field(default_factory=dict)  # their classes
    outputs: list[events.OutputsEvent] = field(default_factory=list)
    _table: Table = field(default_factory=Table)
    _settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)

    def add(self, event: events.Event) -> None:
        match event:
            case StepEvent():
                self._add_step(Step(self.writer.rank or 0, event, self._table, self._settings))
            case events.ParametersEvent():
                self._table, self.device = Table.from_event(event), event.device
            case events.SettingsEvent():
                self._settings = self._settings | {event.optimizer: event.groups}
                self.optimizers[event.optimizer] = event.kind
            case events.OutputsEvent():
                self.outputs.append(event)

    def _add_step(self, step: Step) -> None:
        number, event = step.number, step.event
        self.last_step = max(self.last_step, number)
        if event.weight_sketches is not None:
            self.sketched[number] = step
        if number and number % (1 << max(0, number.bit_length() - _DENSE_BITS)) == 0:
            self.curve[number] = StepEvent(
                step=number,
                loss=event.loss,
                backwards=event.backwards,
                overflow=event.overflow,
                lr=event.lr,
            )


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
    is_fingerprint: bool = False

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        # First, so that a run that is seen to have ended is read to its end.
        run = Assessor().assess(folder)
        attempts: dict[int, dict[int, RankLog]] = {}
        for log in folder.logs():
            logged = all_events(log)
            writer = next(logged, None)
            if isinstance(writer, events.ProcessEvent) and writer.role == "rank":
                rank = RankLog(writer)
                attempts.setdefault(writer.attempt or 0, {})[writer.rank or 0] = rank
                for event in logged:
                    rank.add(event)
        first = min(attempts, key=lambda n: (_lack_of_data(attempts[n].values()), n), default=0)
        ranks = dict(sorted(attempts.get(first, {}).items()))
        return cls(
            folder.id, run.description, ranks, first, len(attempts), run.status, run.findings
        )

    @property
    def name(self) -> str:
        return self.description.name or self.id

    @property
    def world_size(self) -> int:
        return max((rank.writer.world_size or 1 for rank in self.ranks.values()), default=0)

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
        return any(step.event.gradient_sketches is not None for step in steps)

    def at(self, step: int) -> list[Step]:
        """Each rank's record of a sketched step."""
        return [rank.sketched[step] for rank in self.ranks.values() if step in rank.sketched]

    def _curve_at(self, step: int) -> list[StepEvent]:
        return [rank.curve[step] for rank in self.ranks.values() if step in rank.curve]

    def learning_rates(self, step: int) -> list[float]:
        return [event.lr for event in self._curve_at(step) if event.lr is not None]

    def overflows(self, step: int) -> set[bool]:
        """Whether the ranks' gradient scalers skipped the step. Empty without a scaler."""
        return {event.overflow for event in self._curve_at(step) if event.overflow is not None}

    def skipped(self, step: int) -> bool:
        return any(self.overflows(step))

    @property
    def optimizer_classes(self) -> set[str]:
        return {kind for rank in self.ranks.values() for kind in rank.optimizers.values()}

    @property
    def backward_passes(self) -> int:
        """In a step, on a rank."""
        return max((event.backwards or 1 for event in self._curve_at(1)), default=1)

    @property
    def divisors(self) -> set[int]:
        """What a sum may have been taken over: ranks along a mesh axis, micro-batches, or both."""
        sizes = [n for n in range(1, self.world_size + 1) if self.world_size % n == 0] or [1]
        return {size * passes for size in sizes for passes in (1, self.backward_passes)}

    @property
    def curve_steps(self) -> list[int]:
        return sorted({step for rank in self.ranks.values() for step in rank.curve})


def _lack_of_data(ranks: Iterable[RankLog]) -> int:
    return min(0 if rank.last_step else 1 if rank.outputs else 2 for rank in ranks)


def roundoff(dtype: str) -> float:
    return _DTYPES.get(dtype, _DTYPES["float32"])[0]


def weight_tolerance(*dtypes: str) -> float:
    """Equal weights differ only by the sketch's error, or by a cast."""
    cast = 4 * max(map(roundoff, dtypes)) if len(set(dtypes)) > 1 else 0
    return 10 * SKETCH_ERROR + cast


@dataclass(frozen=True)
class Precision:
    dtype: str
    tolerance: float
    kinks: bool  # a ReLU or the like, where the least change can switch a gradient on or off
    clips_on_cpu: bool

    @classmethod
    def of(cls, runs: Iterable[Recording], tolerance: float | None = None) -> Self:
        dtypes, kinks, clips = {"float32"}, False, False
        for rank in (rank for run in runs for rank in run.ranks.values()):
            dtypes.update(row.dtype for event in rank.outputs[:8] for row in event.modules)
            for step in list(rank.sketched.values())[:5]:
                event = step.event
                dtypes.update(parameter.dtype for parameter in step.table.parameters)
                dtypes.update([event.autocast or "", *event.compute_dtypes])
                kinks |= bool(event.kinks)
                clips |= event.clipped and rank.device == "cpu"
        dtype = next(dtype for dtype in reversed(_DTYPES) if dtype in dtypes)
        return cls(dtype, _DTYPES[dtype][1] if tolerance is None else tolerance, kinks, clips)

    @property
    def is_float32(self) -> bool:
        return self.dtype == "float32"
