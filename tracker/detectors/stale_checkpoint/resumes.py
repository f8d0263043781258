"""A resume must restore what was saved: weights, optimizer state, learning rate and loss scale."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.analysis.checkpoints import match_by_name
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Attempt, Process
from tracker.analysis.steps import Table, describe_parameters, parameter_names, unpack
from tracker.detectors.base import Detector
from tracker.detectors.stale_checkpoint.saves import STALE_CHECKPOINT
from tracker.runners.probe.events import (
    Event,
    LoadedEvent,
    RenamedEvent,
    ResumedEvent,
    SavedEvent,
    StepEvent,
)

MAX_LOADS = 64  # before one update; a large checkpoint is many files
MAX_RESUMES = 64
_ADVICE = {
    "weights": "Load the state dict into the model that is trained, with strict=True, and mind a "
    "`module.` in front of its keys.",
    "optimizer": "Pass the saved state to optimizer.load_state_dict.",
    "schedule": "Load the scheduler's state dict after the scheduler has been made.",
    "scale": "Pass the saved state to scaler.load_state_dict.",
}
_IF_MEANT = "If a new stage of training is meant, save the weights alone for it."
_NEW_STAGE = "Nothing is wrong if this is a new stage of training, as its other settings suggest."


@dataclass(frozen=True)
class _Unrestored:
    what: str
    clause: str
    path: str
    # Starting afresh from another run's weights is fine-tuning, and no fault.
    certain: bool = False
    parameters: tuple[str, ...] = ()


class IncompleteResume(Detector):
    KINDS = (STALE_CHECKPOINT,)
    EVENTS = (SavedEvent, LoadedEvent, RenamedEvent, ResumedEvent, StepEvent)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._loads: dict[int, deque[LoadedEvent]] = defaultdict(lambda: deque(maxlen=MAX_LOADS))
        self._scales: dict[int, LoadedEvent] = {}  # by rank: its next step must have this scale
        self._first_rates: dict[int | None, float | None] = {}
        self._unrestored: dict[int, dict[int, list[_Unrestored]]] = {}  # by step and rank
        self._new_stages: set[tuple[int, int]] = set()  # steps and ranks
        self._complete: set[int] = set()  # steps before which some rank restored everything
        self._saved_tables: dict[int | None, Table] = {}  # by rank, its table at its last save

    def see_event(self, process: Process, event: Event) -> None:
        rank, saved_paths = process.rank, self.attempt.run.saved
        match event:
            case StepEvent():
                self._first_rates.setdefault(rank, event.lr)
                if rank is not None and (load := self._scales.pop(rank, None)):
                    self._note(event.step, rank, _lost_scale(load, event.scale))
            case RenamedEvent() if event.path in saved_paths:
                saved_paths.add(event.to)
            case SavedEvent():
                self._saved_tables[rank] = process.table
                # A framework saves the optimizer unasked, so taking the weights alone is no fault.
                if not event.automatic:
                    saved_paths.add(event.path)
            case LoadedEvent() if rank is not None:
                self._loads[rank].append(event)
            case ResumedEvent() if rank is not None and (loads := self._loads.pop(rank, None)):
                self._note(event.step, rank, self._judge(rank, loads, event, process.table))

    def _note(self, step: int, rank: int, unrestored: list[_Unrestored]) -> None:
        steps = [known for known, ranks in self._unrestored.items() if rank in ranks]
        if unrestored and len(steps) < MAX_RESUMES:
            self._unrestored.setdefault(step, {}).setdefault(rank, []).extend(unrestored)

    def _judge(
        self, rank: int, loads: Iterable[LoadedEvent], resumed: ResumedEvent, table: Table
    ) -> list[_Unrestored]:
        digests = unpack(resumed.digests, "<u8").tolist()
        if len(digests) != len(table.parameters):
            return []
        restored: set[int] = set()
        missed, source = {}, None
        judged = _in_training(table, resumed.optimizer)
        for load in loads:
            for match in match_by_name(load.tensors, table.parameters):
                positions = [position for position in match.positions if position in judged]
                if equal := {p for p in positions if digests[p] == match.digest}:
                    restored, source = restored | equal, load
                elif positions:
                    missed[positions[0]] = load
        if source is None:  # nothing was restored
            first = next(iter(missed.values()), None)
            if first and not resumed.elsewhere and (first.step == 0 or resumed.filled):
                return [_lost_weights(table, missed, first.path, certain=True)]
            return []
        if source.scales:
            self._scales[rank] = source
        first_rate = self._first_rates.get(rank)
        unrestored = [*_lost_state(source, resumed, first_rate)]
        is_fresh = not resumed.states and not any(resumed.schedulers)
        has_other_rate = _has_other_rate(source, resumed, first_rate)
        if is_fresh and (has_other_rate or self._trains_others(rank, table, resumed)):
            self._new_stages.add((resumed.step, rank))
        if not unrestored and source.optimizers:
            self._complete.add(resumed.step)
        lost = [p for p, load in missed.items() if load is source and p not in restored]
        if lost and source.optimizers:  # a new head on pretrained weights is no resume
            unrestored.insert(0, _lost_weights(table, lost, source.path, certain=False))
        return unrestored

    def _trains_others(self, rank: int, table: Table, resumed: ResumedEvent) -> bool:
        """Whether it trains other parameters than any optimizer did before, as after unfreezing."""
        attempts = self.attempt.run.attempts.values()
        earlier = [one.ranks.get(rank) for one in attempts if one.number < self.attempt.number]
        tables = [self._saved_tables.get(rank), *(process.table for process in earlier if process)]
        before = [names for one in tables if one for names in _trained(one).values()]
        return bool(before) and _trained(table).get(resumed.optimizer) not in before

    def findings(self, now: float) -> Iterator[Finding]:
        """The first incomplete resume, and the first that is an alarm if that one is not."""
        reported = set()
        for step, ranks in sorted(self._unrestored.items()):
            finding = self._finding(step, ranks)
            if finding.is_alarm not in reported:
                reported.add(finding.is_alarm)
                yield finding

    def _finding(self, step: int, ranks: dict[int, list[_Unrestored]]) -> Finding:
        found = (item for _, own in sorted(ranks.items(), reverse=True) for item in own)
        unrestored = list({item.what: item for item in found}.values())
        path = unrestored[0].path
        is_new_stage = all((step, rank) in self._new_stages for rank in ranks)
        is_certain = any(item.certain for item in unrestored)
        # Ranks that restore different things are at fault wherever the checkpoint came from.
        is_certain |= len(ranks) < len(self.attempt.ranks) and step in self._complete
        is_resume = is_certain or (path in self.attempt.run.saved and not is_new_stage)
        advice = [_ADVICE[item.what] for item in unrestored]
        if is_new_stage and not is_resume:
            advice = [_NEW_STAGE, "To resume instead:", *advice]
        elif not is_certain:
            advice.append(_IF_MEANT)
        return Finding(
            kind=STALE_CHECKPOINT.name,
            severity=Severity.WARNING if is_resume else Severity.INFO,
            summary=f"{phrases.sentence(phrases.ranks(ranks))} loaded {path} before step "
            f"{phrases.step(step)}, but {phrases.listed([item.clause for item in unrestored], 4)}.",
            advice=" ".join(advice),
            step=step,
            ranks=tuple(sorted(ranks)),
            parameters=tuple(name for item in unrestored for name in item.parameters),
            evidence={"path": path, "not_restored": [item.what for item in unrestored]},
            key=f"resume {step}",
        )


def _in_training(table: Table, optimizer: int) -> set[int]:
    """The matrices of the optimizer's models. Vectors often start equal without being restored."""
    models = {p.model for p in table.parameters if p.optimizer == optimizer and p.module}
    return {
        position
        for position, parameter in enumerate(table.parameters)
        if len(parameter.shape) > 1 and (parameter.model in models or not models)
    }


def _trained(table: Table) -> dict[int, set[str]]:
    """By optimizer."""
    trained: dict[int, set[str]] = defaultdict(set)
    for parameter in table.parameters:
        if parameter.optimizer is not None and parameter.trainable:
            trained[parameter.optimizer].add(parameter.name)
    return trained


def _lost_weights(table: Table, positions: Iterable[int], path: str, certain: bool) -> _Unrestored:
    lost = table.at(positions)
    clause = f"{describe_parameters(lost, [table])} did not get the saved values"
    return _Unrestored("weights", clause, path, certain, parameter_names(lost))


def _has_other_rate(load: LoadedEvent, resumed: ResumedEvent, first_rate: float | None) -> bool:
    """A script that resumes builds the optimizer that it had. A new stage builds another."""
    saved, rate = load.optimizers, resumed.initial_lr or resumed.lr
    if not saved or not rate or resumed.lr == first_rate != 0:
        return False
    initial = [one.initial_lr for one in saved if one.initial_lr is not None]
    if len(initial) == len(saved):
        return not any(math.isclose(rate, old) for old in initial)
    # A rate that is set by hand may have moved on a little, or begun its decay again.
    return all(rate <= (one.lr or 0) / 2 for one in saved)


def _lost_state(
    load: LoadedEvent, resumed: ResumedEvent, first_rate: float | None
) -> Iterator[_Unrestored]:
    saved, path = load.optimizers, load.path
    if saved and all(one.states for one in saved) and not resumed.states:
        yield _Unrestored("optimizer", "the optimizer's state started empty", path)
    epochs, epochs_now = load.schedulers, resumed.schedulers
    rates, rate = [one.lr for one in saved if one.lr is not None], resumed.lr or 0.0
    rate_differs = bool(rates and rate) and not any(math.isclose(rate, old) for old in rates)
    # A script may choose another rate. Its first one again, or a new schedule, is no choice.
    restarted = list(epochs_now) == [0] or any(one.initial_lr == rate for one in saved)
    if epochs and epochs_now and max(epochs_now) < min(epochs):
        clause = f"the LR scheduler started at {max(epochs_now)} instead of {min(epochs)}"
        yield _Unrestored("schedule", clause, path, certain=bool(resumed.states))
    elif rate_differs and (rate == first_rate or restarted):
        clause = f"the learning rate was {rate:g} instead of {rates[0]:g}"
        yield _Unrestored("schedule", clause, path)


def _lost_scale(load: LoadedEvent, scale: float | None) -> list[_Unrestored]:
    if scale is None or repr(scale) in map(repr, load.scales):  # NaN is not equal to itself
        return []
    clause = f"the loss scale was {scale:g} instead of {load.scales[0]:g}"
    return [_Unrestored("scale", clause, load.path)]
