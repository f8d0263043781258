"""Reads from a run's logs what a comparison needs, and in which precision it computed."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from tracker.analysis.assessment import Assessment, Status
from tracker.analysis.description import Description
from tracker.analysis.findings import Finding
from tracker.analysis.steps import Step, Table
from tracker.compare.reloads import Reload, with_reloads
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import all_events
from tracker.monitor import Assessor
from tracker.runners.probe import events
from tracker.runners.probe.events import StepEvent

_DENSE_BITS = 10  # a curve has every step up to 1,024, then 512 steps to each doubling
_AFTER_A_RESUME = 64  # steps of the reference that are kept besides
# Per dtype: its unit roundoff, and how far correct gradients may be apart on equal weights.
_DTYPES = {
    "float32": (2.0**-24, 2e-4),
    "tfloat32": (2.0**-11, 0.02),
    "float16": (2.0**-11, 0.02),
    "bfloat16": (2.0**-8, 0.06),
}
SKETCH_ERROR = 2e-6  # of a sketch itself, which is summed and stored in float32


class Digests(NamedTuple):
    """What shows that two ranks' steps are equal to the bit."""

    weights: str | None
    gradients: int | None
    batch: str | None


@dataclass
class RankLog:
    writer: events.ProcessEvent
    device: str | None = None
    last_step: int = 0
    last_event: StepEvent | None = None  # of that step
    sketched: dict[int, Step] = field(default_factory=dict)  # by number, from 0
    curve: dict[int, StepEvent] = field(default_factory=dict)  # a few fields of nearly every step
    optimizers: dict[int, str] = field(default_factory=dict)  # their classes
    outputs: list[events.OutputsEvent] = field(default_factory=list)
    digests: dict[int, Digests] = field(default_factory=dict)  # at step 0 and those of the curve
    # Where buffers were sketched: each one's row, and the packed sketches.
    buffers: dict[int, tuple[list[events.SketchedBuffer], str]] = field(default_factory=dict)
    resumed: events.ResumedEvent | None = None  # if it loaded a checkpoint before its first step
    counted_before: int | None = None  # the steps that the job itself had counted by then
    loads_state: bool = False  # that checkpoint holds an optimizer's state
    loads_later: bool = False
    # The curve is not thinned after a step with one of these numbers, or weights of such a digest.
    resumes: frozenset[int | str | None] = frozenset()
    _dense_until: int = 0
    _buffers: list[events.SketchedBuffer] = field(default_factory=list)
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
            case events.LoadedEvent(step=0):
                self.loads_state |= any(one.states for one in event.optimizers)
            case events.ResumedEvent() if event.step > 1:
                self.loads_later = True
            case events.ResumedEvent() if not event.elsewhere:
                self.resumed = self.resumed or event

    def _add_step(self, step: Step) -> None:
        number, event = step.number, step.event
        if number >= self.last_step:
            self.last_step, self.last_event = number, event
        if event.weight_sketches is not None:
            self.sketched[number] = step
        if event.buffer_sketches:
            self._buffers = event.sketched_buffers or self._buffers
            self.buffers[number] = self._buffers, event.buffer_sketches
        self.loads_later |= event.restored and number > 1
        if self.counted_before is None and event.job_step is not None and number:
            self.counted_before = event.job_step - number
        if number in self.resumes or event.digest in self.resumes:
            self._dense_until = number + _AFTER_A_RESUME
        if number > self._dense_until and number % (1 << max(0, number.bit_length() - _DENSE_BITS)):
            return
        marks = zlib.crc32(event.gradients.encode()) if event.gradients else None
        self.digests[number] = Digests(event.digest, marks, event.batch)
        if number:
            self.curve[number] = StepEvent(
                step=number,
                loss=event.loss,
                backwards=event.backwards,
                overflow=event.overflow,
                lr=event.lr,
            )

    @property
    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(row.name, row.shape) for row in self._table.parameters]


@dataclass(frozen=True)
class Recording:
    """The first attempt that trained; or one of its `parts`, which is a recording too."""

    id: str
    description: Description
    ranks: dict[int, RankLog]  # in order
    attempt: int
    attempts: int
    status: Status
    findings: tuple[Finding, ...]
    is_fingerprint: bool = False
    # If it was resumed: each stretch between two resumes, with its own steps counted from 1.
    parts: tuple["Recording", ...] = ()
    start: int = 0  # the job's steps before it

    @classmethod
    def read(cls, folder: RunFolder, candidate: "Recording | None" = None) -> Self:
        """A long run is thinned, but not where the `candidate` was resumed."""
        # First, so that a run that is seen to have ended is read to its end.
        run = Assessor().assess(folder)
        resumes = frozenset(candidate._resumes() if candidate else ())
        attempts: dict[int, dict[int, RankLog]] = {}
        files: dict[int, dict[int, LogFile]] = {}
        for log in folder.logs():
            logged = all_events(log)
            writer = next(logged, None)
            if isinstance(writer, events.ProcessEvent) and writer.role == "rank":
                rank = RankLog(writer, resumes=resumes)
                attempts.setdefault(writer.attempt or 0, {})[writer.rank or 0] = rank
                files.setdefault(writer.attempt or 0, {})[writer.rank or 0] = log
                for event in logged:
                    rank.add(event)
        first = min(attempts, key=lambda n: (_lack_of_data(attempts[n].values()), n), default=0)
        ranks = dict(sorted(attempts.get(first, {}).items()))
        whole = cls(
            folder.id, run.description, ranks, first, len(attempts), run.status, run.findings
        )
        starts = _starts(run, first)
        parts = tuple(
            replace(whole, ranks=own, attempt=number, start=starts.get(number, 0) + start)
            for number, logs in sorted(attempts.items())
            if _lack_of_data(logs.values()) == 0
            for start, own in _stretches(dict(sorted(logs.items())), files[number])
        )
        return replace(whole, parts=parts) if len(parts) > 1 else whole

    def _resumes(self) -> Iterator[int | str]:
        """The steps of a reference, and the digests of its weights, that this may go on from."""
        for part in self.parts or [self]:
            yield from (part.start, self.counted_before + part.start)
            yield from part.weight_digests(0)

    @property
    def resumed(self) -> list[events.ResumedEvent]:
        return [rank.resumed for rank in self.ranks.values() if rank.resumed]

    @property
    def counted_before(self) -> int:
        return max((rank.counted_before or 0 for rank in self.ranks.values()), default=0)

    def digests(self, step: int) -> list[Digests]:
        return [rank.digests[step] for rank in self.ranks.values() if step in rank.digests]

    def weight_digests(self, step: int) -> list[str]:
        """Of each rank, or none if one lacks it."""
        found = [own.weights for own in self.digests(step) if own.weights]
        return found if len(found) == len(self.ranks) else []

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

    @property
    def state_keys(self) -> set[str]:
        """Those of its optimizers' state that were sketched."""
        steps = (step for rank in self.ranks.values() for step in rank.sketched.values())
        return {key for step in steps for key in step.event.state_sketches or ()}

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
        return max((event.backwards or 1 for event in self._curve_at(self.start + 1)), default=1)

    @property
    def divisors(self) -> set[int]:
        """What a sum may have been taken over: ranks along a mesh axis, micro-batches, or both."""
        sizes = [n for n in range(1, self.world_size + 1) if self.world_size % n == 0] or [1]
        return {size * passes for size in sizes for passes in (1, self.backward_passes)}

    @property
    def curve_steps(self) -> list[int]:
        return sorted({step for rank in self.ranks.values() for step in rank.curve})


def _starts(run: Assessment, first: int) -> dict[int, int]:
    """By attempt, the updates since the first began. Models that take turns have several a step."""
    starts = dict(run.starts)
    began = starts.get(first, 0)
    ranks = (one for one in run.members if one.attempt == first and one.job_step > began)
    per_step = min((round(one.steps / (one.job_step - began)) for one in ranks), default=1)
    return {attempt: max(0, start - began) * max(1, per_step) for attempt, start in starts.items()}


def _stretches(
    logs: dict[int, RankLog], files: dict[int, LogFile]
) -> list[tuple[int, dict[int, RankLog]]]:
    """An attempt, cut where all of its ranks resumed by themselves, and the start of each piece."""
    if not all(log.loads_later for log in logs.values()):
        return [(0, logs)]
    cut: dict[int, list[tuple[int, RankLog]]] = {}
    for rank, log in logs.items():
        own = cut[rank] = [(0, RankLog(log.writer))]
        for event in with_reloads(all_events(files[rank])):
            if isinstance(event, Reload):
                own.append((event.start, RankLog(log.writer, _buffers=own[-1][1]._buffers)))
            else:
                own[-1][1].add(event)
    starts, *others = ([start for start, _ in own] for own in cut.values())
    if any(other != starts for other in others):
        return [(0, logs)]
    return [(start, {n: own[at][1] for n, own in cut.items()}) for at, start in enumerate(starts)]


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
