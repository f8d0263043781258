"""Dropout and BatchNorm are meant to be in train mode for training, and for nothing else."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import Attempt, Process
from tracker.detectors.base import Detector, FindingKind
from tracker.runners.probe.events import EvalModule, Event, ExtraForwardsEvent, ModeEvent

WRONG_MODE = FindingKind(
    "wrong_mode",
    meaning="A model is trained in eval mode, or a validation changes BatchNorm's statistics.",
    remedy="Call model.eval() before each validation, and model.train() after it.",
    needs_all="events",
)
MIN_STEPS = 3  # in a row: a script may validate between a backward pass and its update
ROLLOUT_STEPS = 4  # that one batch of rollouts may be trained on

_EFFECTS = {"dropout": "dropout is off", "BatchNorm": "BatchNorm's statistics stand still"}


@dataclass
class _EvalSteps:
    """The stretches of steps in which one optimizer of one rank trained a module in eval mode."""

    modules: list[EvalModule] = field(default_factory=list)  # in the first stretch
    first: int = 0
    first_end: int = 0
    steps: int = 0
    stretches: int = 0
    is_chosen: bool = True  # no validation came just before any of them

    def add(self, began: ModeEvent, last: int) -> None:
        if last - began.step + 1 < MIN_STEPS:
            return
        if not self.stretches:
            self.modules, self.first, self.first_end = began.modules, began.step, last
        self.steps, self.stretches = self.steps + last - began.step + 1, self.stretches + 1
        self.is_chosen &= began.validated is False


class WrongMode(Detector):
    KINDS = (WRONG_MODE,)
    EVENTS = (ModeEvent, ExtraForwardsEvent)

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        # By rank and optimizer: what was in eval mode from its first step, and since when more is.
        self._initial: dict[tuple[int, int], set[tuple[str, str]]] = {}
        self._from_start: dict[tuple[int, int], ModeEvent] = {}  # of whole models
        self._open: dict[tuple[int, int], ModeEvent] = {}
        self._closed: dict[tuple[int, int], _EvalSteps] = defaultdict(_EvalSteps)
        self._extra: dict[int, list[ExtraForwardsEvent]] = defaultdict(list)

    def see_event(self, process: Process, event: Event) -> None:
        if process.rank is None:
            return
        if isinstance(event, ExtraForwardsEvent):  # the probe writes only the first few
            self._extra[process.rank].append(event)
        elif isinstance(event, ModeEvent):
            key = process.rank, event.optimizer
            if event.first:
                if not all(one.name for one in event.modules):
                    self._from_start.setdefault(key, event)
                self._initial[key] = {(one.model, one.name) for one in event.modules}
            initial = self._initial.get(key, set())
            modules = [one for one in event.modules if (one.model, one.name) not in initial]
            if not modules and (began := self._open.pop(key, None)):
                self._closed[key].add(began, event.step - 1)
            elif modules and key not in self._open:
                self._open[key] = replace(event, modules=modules)
            initial.intersection_update((one.model, one.name) for one in event.modules)

    def findings(self, now: float) -> Iterator[Finding]:
        found = {key: replace(steps) for key, steps in self._closed.items()}
        for key, began in self._open.items():
            found.setdefault(key, _EvalSteps()).add(began, self.attempt.ranks[key[0]].steps)
        if found := {key: steps for key, steps in sorted(found.items()) if steps.stretches}:
            yield _trained_in_eval(found)
        elif never_left := {k: one for k, one in self._from_start.items() if self._initial[k]}:
            yield _began_in_eval(never_left)
        validations = {rank: _validations(events) for rank, events in sorted(self._extra.items())}
        if validations := {rank: events for rank, events in validations.items() if events}:
            yield self._validated_in_train(validations)

    def _validated_in_train(self, by_rank: dict[int, list[ExtraForwardsEvent]]) -> Finding:
        rank, events = min(by_rank.items(), key=lambda one: one[1][0].step)
        passes = next(event.no_grad for event in events if event.no_grad)
        after = phrases.listed([phrases.step(event.step - 1) for event in events])
        summary = (
            f"After steps {after}, {events[0].model} ran in train mode without gradients, on "
            f"{passes} {'batch' if passes == 1 else 'batches'} each time. That changed the "
            f"statistics of {events[0].layer} and any other BatchNorm layer."
        )
        # A GAN draws its samples in train mode by custom.
        may_be_meant = self.attempt.ranks[rank].count.takes_turns or _are_rollouts(events)
        return Finding(
            kind=WRONG_MODE.name,
            severity=Severity.INFO if may_be_meant else Severity.WARNING,
            summary=summary,
            advice="If that is a validation, its data leaks into the model and its scores are off. "
            "Call model.eval() before it, and model.train() after it.",
            step=events[0].step,
            ranks=tuple(by_rank),
            evidence={"reason": "validated_in_train", "layer": events[0].layer},
            key="validated_in_train",
        )


def _validations(events: list[ExtraForwardsEvent]) -> list[ExtraForwardsEvent]:
    """The first is never watched. It counts if it was as long as one that was."""
    seen = next((event for event in events if event.no_grad), None)
    if seen is None:
        return []
    # DDP's broadcast of the buffers is one more write.
    alike = [e for e in events if e.no_grad != 0 and abs(e.writes - seen.writes) <= 1]
    return alike if len(alike) > 1 else []


def _are_rollouts(events: list[ExtraForwardsEvent]) -> bool:
    """Those come before the first step too, and make up much of the job."""
    first, second = events[:2]
    is_frequent = second.step - first.step <= ROLLOUT_STEPS + 2 * first.writes
    return is_frequent and first.at_start >= first.writes


def _in_eval(modules: list[EvalModule], when: str) -> str:
    names = [f"{one.name} of {one.model}" if one.name else one.model for one in modules]
    kinds = {kind for one in modules for kind in one.layers}
    effects = phrases.listed([effect for kind, effect in _EFFECTS.items() if kind in kinds])
    verb = "was" if len(names) == 1 else "were"
    return f"{phrases.listed(names)} {verb} trained in eval mode {when}. In that mode {effects}."


def _began_in_eval(found: dict[tuple[int, int], ModeEvent]) -> Finding:
    first = found[min(found)]
    return Finding(
        kind=WRONG_MODE.name,
        severity=Severity.INFO,
        summary=_in_eval(first.modules, f"from step {phrases.step(first.step)} on"),
        advice="Unless that is meant, call model.train(). from_pretrained leaves eval mode on.",
        step=first.step,
        ranks=tuple(sorted({rank for rank, _ in found})),
        evidence={"reason": "began_in_eval"},
        key="began_in_eval",
    )


def _trained_in_eval(found: dict[tuple[int, int], _EvalSteps]) -> Finding:
    steps = min(found.values(), key=lambda one: (one.is_chosen, one.first))
    first, last = phrases.step(steps.first), phrases.step(steps.first_end)
    summary = _in_eval(steps.modules, f"from step {first} to {last}")
    if steps.stretches > 1:
        summary += f" It happened {steps.stretches} times, for {steps.steps:,} steps in all."
    is_chosen = steps.is_chosen and steps.stretches == 1
    if is_chosen:
        summary += " No validation came just before, so it may be meant."
    return Finding(
        kind=WRONG_MODE.name,
        severity=Severity.INFO if is_chosen else Severity.WARNING,
        summary=summary,
        advice="Call model.train() after each validation, not only at the start of an epoch.",
        step=steps.first,
        ranks=tuple(sorted({rank for rank, _ in found})),
        evidence={"reason": "trained_in_eval", "steps": steps.steps},
        key="trained_in_eval",
    )
