"""What a process saves, or a driver is left with, must be what was trained."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.checkpoints import match_by_name
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.inference import Topology
from tracker.detectors.base import FindingKind, TopologyDetector
from tracker.runners.probe.events import Event, HeldEvent, RenamedEvent, SavedEvent

STALE_CHECKPOINT = FindingKind(
    "stale_checkpoint",
    meaning="A save holds the initial weights, or a resume did not restore all that was saved.",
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
        self._unjudged: dict[int, deque[SavedEvent]] = defaultdict(deque)  # by rank
        self._drivers: deque[tuple[Process, SavedEvent | HeldEvent]] = deque(
            maxlen=MAX_DRIVER_EVENTS
        )
        self._trained_at: float | None = None
        self._trained_saves = 0
        self._found: Finding | None = None
        self._step = 0

    def see_event(self, process: Process, event: Event) -> None:
        match event:
            case RenamedEvent():
                self._rename(process, event)
            case SavedEvent() if process.rank is not None:
                self._unjudged[process.rank].append(event)
            case SavedEvent() | HeldEvent() if event.untouched is not None:
                self._drivers.append((process, event))

    def _rename(self, process: Process, move: RenamedEvent) -> None:
        def renamed(save: SavedEvent) -> SavedEvent:
            return replace(save, path=move.to) if save.path == move.path else save

        if process.rank in self._unjudged:
            self._unjudged[process.rank] = deque(map(renamed, self._unjudged[process.rank]))
        for index, (driver, event) in enumerate(list(self._drivers)):
            if isinstance(event, SavedEvent):
                self._drivers[index] = driver, renamed(event)

    def see_step(self, step: AlignedStep) -> None:
        self._step = step.number
        if step.number and self._trained_at is None:
            self._trained_at = min(own.event.time for own in step.ranks.values())
        if self._unjudged:
            self._judge_ranks(before=step.number)

    def _judge_ranks(self, before: float) -> None:
        """One save of trained weights excuses the others of its step, such as the initial ones."""
        stale: dict[int, list[tuple[int, SavedEvent, list[str]]]] = defaultdict(list)
        excused = set()
        for rank, events in sorted(self._unjudged.items()):
            while events and events[0].step < before:
                event = events.popleft()
                names = self._untrained(rank, event, event.step)
                if names:
                    stale[event.step].append((rank, event, names))
                elif names is not None:
                    excused.add(event.step)
            if not events:
                del self._unjudged[rank]
        self._trained_saves += len(excused)
        if self._found is None and (step := min(stale.keys() - excused, default=None)):
            (_, event, names), ranks = stale[step][0], sorted({save[0] for save in stale[step]})
            self._found = Finding(
                kind=STALE_CHECKPOINT.name,
                severity=Severity.ERROR,
                summary=f"{phrases.sentence(phrases.ranks(ranks))} saved {event.path} after "
                f"step {phrases.step(step)} with the weights of step {phrases.step(0)}, not the "
                "trained ones.",
                advice="Save the model that the optimizer trains, not an earlier copy of it or of "
                "its state dict.",
                step=step,
                ranks=tuple(ranks),
                parameters=tuple(names),
                evidence={"path": event.path},
                key="saved",
            )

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
                if (
                    match.tensor not in untouched
                    and match.digest not in history.first[own].tolist()
                ):
                    return []
                names[tensors[trained[0]].name] = None
        return list(names) or None

    def findings(self, now: float) -> Iterator[Finding]:
        if self.attempt.over:
            self._judge_ranks(before=float("inf"))
        if self._found is not None:
            yield self._found
        is_last = self.attempt.number == self.attempt.run.last_to_train.number
        if is_last and self._trained_at is not None:
            yield from self._judge_drivers(self._trained_at)

    def _judge_drivers(self, trained_at: float) -> Iterator[Finding]:
        rank, run = min(self.topology.tensors.tables, default=0), self.attempt.run
        judged = [
            (event, self._untrained(rank, event, self._step))
            for driver, event in self._drivers
            if (driver.ended or run.over) and event.time > trained_at
            # One that failed or was interrupted never came to take the weights back.
            if not (driver.exit_code and isinstance(event, HeldEvent) and event.when == "exit")
        ]
        if any(names == [] and isinstance(event, SavedEvent) for event, names in judged):
            return
        stale = [(event, names) for event, names in judged if names]
        for event, names in sorted(stale, key=lambda pair: isinstance(pair[0], HeldEvent))[:1]:
            if isinstance(event, SavedEvent):
                severity, did = Severity.ERROR, f"saved {event.path} with"
            elif event.when == "eval":
                severity, did = Severity.WARNING, "went on to evaluate a model with"
            else:
                # If a rank saved what it trained, nothing is lost.
                severity = Severity.INFO if self._trained_saves else Severity.WARNING
                did = "ended with a model that has"
            yield Finding(
                kind=STALE_CHECKPOINT.name,
                severity=severity,
                summary=f"The driver {did} its initial weights, not those that the ranks trained "
                f"for {phrases.count(self._step, 'step')}.",
                advice=_FROM_WORKERS,
                parameters=tuple(names),
                evidence={"path": event.path if isinstance(event, SavedEvent) else None},
                key="driver",
            )


StaleSaves = StaleSave  # TRANSITION
