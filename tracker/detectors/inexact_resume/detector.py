"""A resume must go on from what was saved: weights, optimizer state and the place in the data."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.run_history import RANKS_FOLLOWED, content_key
from tracker.analysis.state import Attempt, Process
from tracker.analysis.steps import Table
from tracker.detectors.base import Detector, FindingKind
from tracker.detectors.inexact_resume.data_position import DataPosition
from tracker.detectors.inexact_resume.difference import ADVICE, Difference
from tracker.detectors.inexact_resume.optimizer_state import lost_scale
from tracker.detectors.inexact_resume.resume import Resume, Verdict
from tracker.detectors.inexact_resume.weights import weight_differences
from tracker.detectors.stale_checkpoint import STALE_CHECKPOINT
from tracker.runners.probe import events

INEXACT_RESUME = FindingKind(
    "inexact_resume",
    meaning="A resume goes on from other weights, optimizer state or data than were saved.",
    remedy="Load the checkpoint last and without a cast, and restore the place in the data.",
    needs_all="events",
)

MAX_LOADS = 64  # before one update; a large checkpoint is many files
MAX_RESUMES = 64  # of a rank
_IF_MEANT = "If a new stage of training is meant, save the weights alone for it."
_NEW_STAGE = "Nothing is wrong if this is a new stage of training, as its other settings suggest."
_AT_THE_END = "Nothing is wrong if the save came at the end of the data."


@dataclass(eq=False)
class _Followed:
    """A resume, and what has come to light since."""

    resume: Resume
    own_saves: tuple[events.TrainingStateEvent, ...]  # in this attempt, before it
    rewritten: set[str] | None  # by the script before every update; None until that is known
    scale: float | None = None  # the loss scale of its first step
    until: float = math.inf  # the last step before the next resume
    verdict: Verdict | None = None
    judged_with: object = None  # the saves of earlier attempts, whose logs may be read later
    position: tuple[object, Difference | None] = field(default=(None, None))  # as of some steps


class InexactResume(Detector):
    KINDS = (INEXACT_RESUME, STALE_CHECKPOINT)
    EVENTS = (
        *(events.SavedEvent, events.TrainingStateEvent, events.RenamedEvent, events.LoadedEvent),
        *(events.ResumedEvent, events.RewrittenEvent, events.StepEvent, events.EpochEvent),
    )

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        # All by rank.
        self._loads: dict[int, deque[events.LoadedEvent]] = {}
        self._last_loads: dict[int, tuple[events.LoadedEvent, ...]] = {}
        self._first_rates: dict[int, float | None] = {}
        self._saved_tables: dict[int, Table] = {}  # at its last save
        self._resumes: dict[int, list[_Followed]] = {}

    def see_event(self, process: Process, event: events.Event) -> None:
        rank, run = process.rank, self.attempt.run
        match event:
            case events.StepEvent() if rank is not None:
                self._see_step(rank, event)
            case events.RenamedEvent() if event.path in run.saved:
                run.saved.add(event.to)
            case events.SavedEvent():
                if rank is not None:
                    self._saved_tables[rank] = process.table
                if rank is not None and rank < RANKS_FOLLOWED:
                    files = run.history[self.attempt.number, rank].files
                    files.append((event.step, content_key(event)))
                # A framework saves the optimizer unasked, so taking the weights alone is no fault.
                if not event.automatic:
                    run.saved.add(event.path)
            case events.TrainingStateEvent() if rank is not None and rank < RANKS_FOLLOWED:
                run.history[self.attempt.number, rank].states.append(event)
            case events.EpochEvent() if rank is not None and rank < RANKS_FOLLOWED:
                run.history[self.attempt.number, rank].epochs.append(event)
            case events.LoadedEvent() if rank is not None:
                self._loads.setdefault(rank, deque(maxlen=MAX_LOADS)).append(event)
            case events.ResumedEvent() if rank is not None:
                self._see_resume(rank, process, event)
            case events.RewrittenEvent() if rank is not None:
                for one in self._resumes.get(rank, ()):
                    resumed = one.resume.event
                    if (resumed.step, resumed.optimizer) == (event.step, event.optimizer):
                        one.rewritten = set(event.parameters)

    def _see_step(self, rank: int, event: events.StepEvent) -> None:
        self._first_rates.setdefault(rank, event.lr)
        if rank < RANKS_FOLLOWED:
            self.attempt.run.history[self.attempt.number, rank].see_step(event)
        if (resumes := self._resumes.get(rank)) and resumes[-1].resume.event.step == event.step:
            resumes[-1].scale = event.scale
            resumes[-1].resume.counts_on = event.step == 1 < (event.job_step or 0)

    def _see_resume(self, rank: int, process: Process, event: events.ResumedEvent) -> None:
        if not event.later:
            self._last_loads[rank] = tuple(self._loads.pop(rank, ()))
        resumes, loads = self._resumes.setdefault(rank, []), self._last_loads.get(rank)
        if event.continued or not loads:
            return
        for one in () if event.later else resumes:
            one.until = min(one.until, event.step - 1)
        if len(resumes) >= MAX_RESUMES:
            return
        trains_others = self._trains_others(rank, process.table, event)
        first_rate = self._first_rates.get(rank)
        resume = Resume(rank, event, process.table, loads, first_rate, trains_others)
        history = self.attempt.run.history.get((self.attempt.number, rank))
        rewritten = None if event.state else set[str]()  # an old log has no word of it
        resumes.append(_Followed(resume, tuple(history.states if history else ()), rewritten))

    def _trains_others(self, rank: int, table: Table, resumed: events.ResumedEvent) -> bool:
        earlier = [one.ranks.get(rank) for one in self._earlier_attempts()]
        tables = [self._saved_tables.get(rank), *(process.table for process in earlier if process)]
        before = [names for one in tables if one for names in _trained(one).values()]
        return bool(before) and _trained(table).get(resumed.optimizer) not in before

    def _earlier_attempts(self) -> list[Attempt]:
        attempts = sorted(self.attempt.run.attempts.items())
        return [one for number, one in attempts if number < self.attempt.number]

    def _verdict(self, one: _Followed) -> Verdict | None:
        """With other ranks, the state is divided in another way."""
        alike = (a for a in self._earlier_attempts() if a.world_size == self.attempt.world_size)
        histories = (self.attempt.run.history.get((a.number, one.resume.rank)) for a in alike)
        earlier = [save for history in histories if history for save in history.states][-16:]
        passed_over = self._passed_over(one)
        known = [save.time for save in earlier], passed_over is None, one.resume.counts_on
        if one.judged_with != known:
            one.judged_with = known
            one.verdict = one.resume.judge([*earlier, *one.own_saves], passed_over)
        return one.verdict

    def _saved_at(self, load: events.LoadedEvent, before: int) -> tuple[Attempt, int] | None:
        """The attempt and the step that saved a file, if that attempt had as many ranks."""
        for attempt in (self.attempt, *reversed(self._earlier_attempts())):
            step = attempt.job_step.update_saved_as(load)
            if step and (attempt is not self.attempt or step < before):
                return (attempt, step) if attempt.world_size == self.attempt.world_size else None
        return None

    def _passed_over(self, one: _Followed) -> events.TrainingStateEvent | None:
        """The rank's state when it saved weights of its own, if it loads another rank's instead."""
        resume = one.resume
        loads = [load for load in resume.loads if load.tensors]
        if len(loads) != 1 or not (saved_at := self._saved_at(loads[0], resume.event.step)):
            return None
        (attempt, step), key = saved_at, content_key(loads[0])
        own = self.attempt.run.history.get((attempt.number, resume.rank))
        keys = [content for at, content in own.files if at == step] if own else []
        if own is None or not keys or key in keys:
            return None
        saves = one.own_saves if attempt is self.attempt else own.states
        return next((save for save in saves if save.step == step), None)

    def _differences(self, one: _Followed, verdict: Verdict) -> Iterator[Difference]:
        resume = one.resume
        # A schedule-free optimizer saves an average, and goes back to its own weights in `train()`.
        is_averaged = resume.event.state and "train_mode" in resume.event.state.settings
        if (one.rewritten is not None or self.attempt.over) and not is_averaged:
            reasons = verdict.weights.items()
            lost = {name: why for name, why in reasons if name not in (one.rewritten or ())}
            yield from weight_differences(lost, verdict.got_no_weights or verdict.has_state)
        yield from verdict.differences
        if not (verdict.got_no_weights or resume.event.later):
            yield from lost_scale(verdict.source.scales, one.scale)
            if verdict.goes_on and (position := self._position(one, verdict.source)):
                yield position

    def _position(self, one: _Followed, source: events.LoadedEvent) -> Difference | None:
        run, rank, resumed = self.attempt.run, one.resume.rank, one.resume.event
        attempt, step = self._saved_at(source, resumed.step) or (self.attempt, 0)
        then, now = (run.history.get((a.number, rank)) for a in (attempt, self.attempt))
        if not (step and then and now):
            return None
        saving = (run.history.get((attempt.number, other)) for other in (rank, 0))
        states = (*one.own_saves, *(save for own in saving if own for save in own.states))
        at_save = next((save for save in states if save.step == step), None)
        reached = int(min(one.until, self.attempt.ranks[rank].steps))
        if not self.attempt.over and reached < one.until:
            # Ever more rarely, since all the steps before the resume are gone through.
            reached -= (reached - resumed.step) % (1 << (reached - resumed.step >> 4).bit_length())
        epochs = then.epoch_at(step), now.epoch_at(resumed.step)
        version = attempt.number, attempt.ranks[rank].steps >= step, at_save, epochs, reached
        if one.position[0] != version:
            after = now.batches(resumed.step - 1, one.until)
            position = DataPosition(then.batches(0, step), after, resumed, at_save, epochs)
            # A rollback may keep its iterator, so as to pass over the batches that did harm.
            drawn = now.batches(resumed.step - 3, resumed.step).numbers.tolist()
            is_rollback = step < resumed.step - 1 and len(drawn) == 3
            is_rollback = is_rollback and 0 < drawn[2] - drawn[1] == drawn[1] - drawn[0]
            one.position = version, None if is_rollback else position.difference()
        return one.position[1]

    def findings(self, now: float) -> Iterator[Finding]:
        """The first inexact resume, and the first that is an alarm if that one is not."""
        by_step: dict[int, list[tuple[_Followed, Verdict]]] = defaultdict(list)
        for _, resumes in sorted(self._resumes.items()):
            step = 0
            for one in resumes:
                step = step if one.resume.event.later else one.resume.event.step
                if verdict := self._verdict(one):
                    by_step[step].append((one, verdict))
        reported = set()
        for step, judged in sorted(by_step.items()):
            if (finding := self._finding(step, judged)) and finding.is_alarm not in reported:
                reported.add(finding.is_alarm)
                yield finding

    def _finding(self, step: int, judged: list[tuple[_Followed, Verdict]]) -> Finding | None:
        found = [(one, v, own) for one, v in judged if (own := list(self._differences(one, v)))]
        if not found:
            return None
        first = {d.reason: d for *_, own in reversed(found) for d in reversed(own)}
        differences = [first[reason] for reason in ADVICE if reason in first]
        ranks = {one.resume.rank for one, *_ in found}
        if any(one.what not in ("schedule", "scale", "data") for one in differences):
            unsaved = [one.resume for one, verdict in judged if not verdict.is_own]
            ranks = _with_replicas([one.resume for one, *_ in found], unsaved)
        elif ranks.issuperset(range(RANKS_FOLLOWED)) and differences[-1].what == "data":
            ranks = {one.resume.rank for one, _ in judged}
        path = found[0][1].source.path
        is_new_stage = all(verdict.is_new_stage for _, verdict, _ in found)
        is_certain = any(one.is_certain for one in differences)
        # Ranks that restore different things are at fault wherever the checkpoint came from.
        is_certain |= any(v.goes_on and one.resume.rank not in ranks for one, v in judged)
        is_own = path in self.attempt.run.saved or any(v.is_own for _, v, _ in found)
        is_resume = is_certain or (is_own and not is_new_stage)
        advice = [ADVICE[one.reason] for one in differences]
        if all(one.may_be_meant for one in differences):
            is_resume, advice = False, [_AT_THE_END, "Otherwise:", *advice]
        elif is_new_stage and not is_resume:
            advice = [_NEW_STAGE, "To resume instead:", *advice]
        elif not is_certain and any(one.what != "data" for one in differences):
            advice.append(_IF_MEANT)
        names = (name for *_, own in found for one in own for name in one.parameters)
        lacks_part = any(one.is_whole_part for *_, own in found for one in own)
        return Finding(
            kind=(STALE_CHECKPOINT if lacks_part else INEXACT_RESUME).name,
            severity=Severity.WARNING if is_resume else Severity.INFO,
            summary=f"{phrases.sentence(phrases.ranks(ranks))} loaded {path} before step "
            f"{phrases.step(step)}, but {phrases.listed([one.clause for one in differences], 4)}.",
            advice=" ".join(advice),
            step=step,
            ranks=tuple(sorted(ranks)),
            parameters=tuple(dict.fromkeys(names)),
            evidence={
                "path": path,
                "not_restored": list(dict.fromkeys(one.what for one in differences)),
                "reasons": [one.reason for one in differences],
            },
            key=f"resume {step}",
        )


def _with_replicas(faulty: list[Resume], others: list[Resume]) -> set[int]:
    """With the other ranks that have the same state, but no save of their own to show it."""

    def state(resume: Resume) -> tuple[str, ...]:
        described = resume.event.state
        return resume.event.digests, *(
            one.digests for one in (described.tensors if described else ())
        )

    states = {state(one) for one in faulty if one.event.state}
    return {one.rank for one in faulty} | {
        one.rank for one in others if one.event.state and state(one) in states
    }


def _trained(table: Table) -> dict[int, set[str]]:
    """By optimizer."""
    trained: dict[int, set[str]] = defaultdict(set)
    for parameter in table.parameters:
        if parameter.optimizer is not None and parameter.trainable:
            trained[parameter.optimizer].add(parameter.name)
    return trained
