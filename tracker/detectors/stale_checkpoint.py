"""What a process saves, or a driver is left with, must be what was trained."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.checkpoints import (
    MAX_LISTED_SAVES,
    PendingSaves,
    Save,
    follow_rename,
    listed_saves,
    match_by_name,
)
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.runners.probe.events import Event, HeldEvent, RenamedEvent, SavedEvent

STALE_CHECKPOINT = FindingKind(
    "stale_checkpoint",
    meaning="A save holds the initial weights, or a resume leaves out a whole part of what was "
    "saved.",
    remedy="Save the model that is trained, and load every part of the checkpoint.",
    needs_all="events",
)

MAX_DRIVER_EVENTS = 16  # they are judged at the end
_FROM_WORKERS = (
    "The workers trained copies of their own. Save in rank 0, or load its weights into the "
    "driver's model before using it."
)


class StaleSave(TopologyDetector):
    KINDS = (STALE_CHECKPOINT,)
    EVENTS = (SavedEvent, HeldEvent, RenamedEvent)

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._saves = PendingSaves()
        self._drivers: deque[tuple[Process, Save | HeldEvent]] = deque(maxlen=MAX_DRIVER_EVENTS)
        self._trained_at: float | None = None
        self._has_trained_save = False
        self._step = 0

    def see_event(self, process: Process, event: Event) -> None:
        if process.rank is not None:
            self._saves.see(process, event)
        elif isinstance(event, RenamedEvent):
            follow_rename([one for _, one in self._drivers if isinstance(one, Save)], event)
        elif isinstance(event, SavedEvent) and event.untouched is not None:
            self._drivers.append((process, Save(0, event, event.path)))
        elif isinstance(event, HeldEvent):
            self._drivers.append((process, event))

    def see_step(self, step: AlignedStep) -> None:
        self._step = step.number
        if step.number and self._trained_at is None:
            self._trained_at = min(own.event.time for own in step.ranks.values())
        self._judge_ranks(before=step.number)

    def _judge_ranks(self, before: float) -> None:
        """One save of trained weights excuses the others of its step, such as the initial ones."""
        for step, saves in self._saves.take_before(before):
            judged = [(save, self._untrained(save.rank, save.event, step)) for save in saves]
            stale = [(save, names) for save, names in judged if names]
            if any(names == [] for _, names in judged):
                self._has_trained_save = True
            elif stale and self.found:
                listed = [*self.found[0].evidence["saves"], *listed_saves(s for s, _ in stale)]
                evidence = self.found[0].evidence | {"saves": listed[-MAX_LISTED_SAVES:]}
                self.found = [replace(self.found[0], evidence=evidence)]
            elif stale:
                (save, names), ranks = stale[0], sorted({save.rank for save, _ in stale})
                finding = Finding(
                    kind=STALE_CHECKPOINT.name,
                    severity=Severity.ERROR,
                    summary=f"{phrases.sentence(phrases.ranks(ranks))} saved {save.path} after "
                    f"step {phrases.step(step)} with the weights of step {phrases.step(0)}, not "
                    "the trained ones.",
                    advice="Save the model that the optimizer trains, not an earlier copy of it "
                    "or of its state dict.",
                    step=step,
                    ranks=tuple(ranks),
                    parameters=tuple(names),
                    evidence={"path": save.path, "saves": listed_saves(s for s, _ in stale)},
                    key="saved",
                )
                self.found.append(finding)

    def _untrained(self, rank: int, event: SavedEvent | HeldEvent, step: int) -> list[str] | None:
        """The trained parameters in it, if all are as at the start. None if it holds none."""
        tensors, history = self.topology.tensors, self.topology.history
        if rank not in tensors.tables:
            return None
        start, untouched = tensors.starts[rank], set(event.untouched or ())
        names: dict[str, None] = {}
        for match in match_by_name(event.tensors, tensors.tables[rank].parameters):
            own = [start + position for position in match.positions]
            # A later model may start from this very save.
            own = [tensor for tensor in own if history.first_step[tensor] <= step]
            if trained := [tensor for tensor in own if history.changed_at[tensor] <= step]:
                is_initial = match.digest in history.first[own].tolist()
                if not (is_initial or match.tensor in untouched):
                    return []
                names[tensors[trained[0]].name] = None
        return list(names) or None

    def findings(self, now: float) -> Iterator[Finding]:
        if self.attempt.over:
            self._judge_ranks(before=math.inf)
        yield from self.found
        is_last = self.attempt.number == self.attempt.run.last_to_train.number
        if is_last and self._trained_at is not None:
            yield from self._judge_drivers(self._trained_at)

    def _judge_drivers(self, trained_at: float) -> Iterator[Finding]:
        rank, run = min(self.topology.tensors.tables, default=0), self.attempt.run
        stale: list[tuple[Save | HeldEvent, list[str]]] = []
        for driver, seen in self._drivers:
            event = seen.event if isinstance(seen, Save) else seen
            # One that failed or was interrupted never came to take the weights back.
            failed = driver.exit_code and isinstance(event, HeldEvent) and event.when == "exit"
            if (driver.ended or run.over) and event.time > trained_at and not failed:
                if names := self._untrained(rank, event, self._step):
                    stale.append((seen, names))
                elif names is not None and isinstance(seen, Save):
                    return
        if stale:
            seen, names = min(stale, key=lambda pair: isinstance(pair[0], HeldEvent))
            if isinstance(seen, Save):
                severity, did = Severity.ERROR, f"saved {seen.path} with"
            elif seen.when == "eval":
                severity, did = Severity.WARNING, "went on to evaluate a model with"
            else:
                # If a rank saved what it trained, nothing is lost.
                severity = Severity.INFO if self._has_trained_save else Severity.WARNING
                did = "ended with a model that has"
            yield Finding(
                kind=STALE_CHECKPOINT.name,
                severity=severity,
                summary=f"The driver {did} its initial weights, not those that the ranks trained "
                f"for {phrases.count(self._step, 'step')}.",
                advice=_FROM_WORKERS,
                parameters=tuple(names),
                evidence={
                    "path": seen.path if isinstance(seen, Save) else None,
                    "saves": listed_saves(one for one, _ in stale if isinstance(one, Save)),
                },
                key="driver",
            )
