"""What a process saves, or a driver is left with, must be what was trained."""

from collections import defaultdict, deque
from collections.abc import Iterator

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.inference import Topology, TopologyDetector
from tracker.detectors.training.checkpoints import entries
from tracker.runners.probe.events import Event

_MOST_KEPT = 16  # of a driver's events, which are judged at the end
_FROM_WORKERS = (
    "The workers trained copies of their own. Save in rank 0, or load its weights into the "
    "driver's model before using it."
)


class StaleSaves(TopologyDetector):
    EVENTS = ("saved", "held", "renamed")

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt, topology)
        self._waiting: dict[int, deque[Event]] = defaultdict(deque)  # by rank, until judged
        self._drivers: deque[tuple[Process, Event]] = deque(maxlen=_MOST_KEPT)
        self._trained_at: float | None = None
        self._trained_saves = 0
        self._found: Finding | None = None
        self._step = 0

    def see_event(self, process: Process, event: Event) -> None:
        if event["type"] == "renamed":
            self._rename(process, event)
        elif process.rank is not None:
            self._waiting[process.rank].append(event)
        elif "untouched" in event:
            self._drivers.append((process, event))

    def _rename(self, process: Process, event: Event) -> None:
        def renamed(saved: Event) -> Event:
            return saved | {"path": event["to"]} if saved.get("path") == event["path"] else saved

        if process.rank in self._waiting:
            self._waiting[process.rank] = deque(map(renamed, self._waiting[process.rank]))
        for place, (driver, saved) in enumerate(list(self._drivers)):
            self._drivers[place] = driver, renamed(saved)

    def see_step(self, step: AlignedStep) -> None:
        self._step = step.number
        if step.number and self._trained_at is None:
            self._trained_at = min(own.event["time"] for own in step.ranks.values())
        if self._waiting:
            self._judge_ranks(before=step.number)

    def _judge_ranks(self, before: float) -> None:
        """One save of trained weights excuses the others of its step, such as the initial ones."""
        stale: dict[int, list[tuple[int, Event, list[str]]]] = defaultdict(list)
        excused = set()
        for rank, events in sorted(self._waiting.items()):
            while events and events[0]["step"] < before:
                event = events.popleft()
                names = self._untrained(rank, event, event["step"])
                if names:
                    stale[event["step"]].append((rank, event, names))
                elif names is not None:
                    excused.add(event["step"])
            if not events:
                del self._waiting[rank]
        self._trained_saves += len(excused)
        if self._found is None and (step := min(stale.keys() - excused, default=None)):
            (_, event, names), ranks = stale[step][0], sorted({save[0] for save in stale[step]})
            self._found = Finding(
                kind=Kind.STALE_CHECKPOINT,
                severity=Severity.ERROR,
                summary=f"{phrases.sentence(phrases.ranks(ranks))} saved {event['path']} after "
                f"step {phrases.step(step)} with the weights of step {phrases.step(0)}, not the "
                "trained ones.",
                advice="Save the model that the optimizer trains, not an earlier copy of it or of "
                "its state dict.",
                step=step,
                ranks=tuple(ranks),
                parameters=tuple(names),
                evidence={"path": event["path"]},
                key="saved",
            )

    def _untrained(self, rank: int, event: Event, step: int) -> list[str] | None:
        """The trained parameters in it, if all are as at the start. None if it holds none."""
        slots, history = self.topology.slots, self.topology.history
        if rank not in slots.tables:
            return None
        start, untouched = slots.starts[rank], set(event.get("untouched", ()))
        names: dict[str, None] = {}
        for entry in entries(event, slots.tables[rank].parameters):
            own = [start + position for position in entry.positions]
            # A later model may start from this very save.
            own = [slot for slot in own if history.first_step[slot] <= step]
            if trained := [slot for slot in own if history.changed_at[slot] <= step]:
                if entry.place not in untouched and entry.digest not in history.first[own].tolist():
                    return []
                names[slots[trained[0]].name] = None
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
        rank, run = min(self.topology.slots.tables, default=0), self.attempt.run
        judged = [
            (event, self._untrained(rank, event, self._step))
            for driver, event in self._drivers
            if (driver.ended or run.over) and event["time"] > trained_at
            # One that failed or was interrupted never came to take the weights back.
            if not (driver.exit_code and event.get("when") == "exit")
        ]
        if any(names == [] and event["type"] == "saved" for event, names in judged):
            return
        stale = [(event, names) for event, names in judged if names]
        for event, names in sorted(stale, key=lambda pair: pair[0]["type"] != "saved")[:1]:
            if event["type"] == "saved":
                severity, deed = Severity.ERROR, f"saved {event['path']} with"
            elif event["when"] == "eval":
                severity, deed = Severity.WARNING, "went on to evaluate a model with"
            else:
                # If a rank saved what it trained, nothing is lost.
                severity = Severity.INFO if self._trained_saves else Severity.WARNING
                deed = "ended with a model that has"
            yield Finding(
                kind=Kind.STALE_CHECKPOINT,
                severity=severity,
                summary=f"The driver {deed} its initial weights, not those that the ranks trained "
                f"for {phrases.count(self._step, 'step')}.",
                advice=_FROM_WORKERS,
                parameters=tuple(names),
                evidence={"path": event.get("path")},
                key="driver",
            )
