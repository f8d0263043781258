"""Where each rank is, as far as its heartbeats and stalls have said."""

import math
from collections import deque
from dataclasses import dataclass, field

from tracker.analysis.state import Attempt, Place, Process
from tracker.analysis.steps import shared_ranks
from tracker.runners.probe.events import (
    Collective,
    CollectivesEvent,
    Event,
    ExceptionEvent,
    GroupEvent,
    HeartbeatEvent,
    InstrumentFailedEvent,
    IssuedEvent,
    OverflowEvent,
    StallEvent,
    SwitchedOffEvent,
    SystemEvent,
)
from tracker.runners.probe.instruments.heartbeat import BEAT_S, BUSY_SHARE, TICK_S

SILENT_S = 3 * BEAT_S
RECENT_CALLS = 8
STEPS_AFTER_TIMEOUT = 2  # an abort frees the stream, so a rank may yet finish its step

# These say nothing. They stand in for events that progress has outdated.
_NO_BEAT = HeartbeatEvent(step=0, progress=0)
_NO_STALL = StallEvent(step=0, progress=0)


@dataclass(eq=False)
class RankState:
    process: Process
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    issued: dict[str, int] = field(default_factory=dict)  # calls, by group or channel
    recent: deque[Collective] = field(default_factory=lambda: deque(maxlen=RECENT_CALLS))
    overflows: deque[int] = field(default_factory=lambda: deque(maxlen=8))
    progress: int = 0
    failed: bool = False
    reports_progress: bool = True
    is_known: bool = True  # whether anything says where it was
    timed_out: bool = False  # a call of its own has reached NCCL's timeout
    cpu_while_silent: float | None = None  # percent, as the supervisor measured it
    _beat: HeartbeatEvent = field(default_factory=lambda: _NO_BEAT)
    _stall: StallEvent = field(default_factory=lambda: _NO_STALL)
    _beats_since_stall: int = 0

    def see(self, event: Event) -> None:
        self.cpu_while_silent = None
        match event:
            case HeartbeatEvent():
                self._beat, self.progress = event, event.progress
                self.issued.update(event.issued or {})
                self._beats_since_stall += 1
                self.timed_out |= self.timeout is not None
            case StallEvent():
                self._stall, self.progress, self._beats_since_stall = event, event.progress, 0
            case IssuedEvent():
                self.issued.update(event.issued)
            case GroupEvent():
                self.groups[event.name] = shared_ranks(tuple(event.ranks))
            case CollectivesEvent():
                self.recent.extend(event.entries[-RECENT_CALLS:])
            case OverflowEvent(found=True):
                self.overflows.append(event.step)
            case ExceptionEvent():
                self.failed = True
            case InstrumentFailedEvent():  # without steps, a job that trains shows no progress
                self.reports_progress &= event.instrument not in ("heartbeat", "steps")
            case SwitchedOffEvent():
                self.reports_progress &= "heartbeat" not in event.instruments

    def _is_current(self, event: HeartbeatEvent | StallEvent) -> bool:
        process = self.process
        return event.progress == self.progress and event.step > process.steps and not process.ended

    @property
    def beat(self) -> HeartbeatEvent:
        return self._beat if self._is_current(self._beat) else _NO_BEAT

    @property
    def stall(self) -> StallEvent:
        return self._stall if self._is_current(self._stall) else _NO_STALL

    @property
    def is_stalled(self) -> bool:
        return self._is_current(self._stall)

    @property
    def stall_is_confirmed(self) -> bool:
        """A later heartbeat has found the rank as its stall describes it."""
        return self.is_stalled and self._beats_since_stall > 1

    @property
    def step(self) -> int:
        on_device = self.process.steps + 1  # a step is logged once the device has finished it
        return on_device if self.gpu_is_behind else self.beat.step or on_device

    @property
    def uses_cpu(self) -> bool:
        return (self.beat.cpu or 0) >= BUSY_SHARE

    @property
    def inactive(self) -> float:
        """Seconds since its last sign of useful work, such as a new line or a batch."""
        return 0.0 if self.beat.interactive else self.beat.still or 0.0

    @property
    def is_working(self) -> bool:
        return not self.beat.idle or self.inactive < min(BEAT_S, self.beat.idle / 4)

    def silence(self, now: float) -> float:
        """Seconds without an event, or 0 while that is no longer than usual."""
        quiet = self.process.quiet(now)
        return quiet if quiet > SILENT_S and not self.process.ended else 0.0

    def idle(self, now: float) -> float:
        """Seconds without progress. Each term is measured on one clock."""
        return (self.beat.idle or 0.0) + self.silence(now)

    def overflowed(self, step: int) -> bool:
        last = self.process.last_step
        return step in self.overflows or bool(last and last.number == step and last.overflow)

    def reached(self, channel: str) -> int:
        """Its last call there, not counting those that its GPU has yet to start."""
        issued = max((self._stall.reached or {}).get(channel, 0), self.issued.get(channel, 0))
        queued = self.first_queued(channel)
        return min(issued, queued - 1) if queued else issued

    def first_queued(self, channel: str) -> int | None:
        return (self.stall.queued or {}).get(channel)

    @property
    def timeout(self) -> float | None:
        """NCCL's timeout, if a call that it waits for will reach it before the next heartbeat."""
        due, seconds = self.stall.timeout or (math.inf, None)
        return seconds if self.beat.time >= due - BEAT_S - TICK_S else None

    @property
    def gpu_is_behind(self) -> bool:
        """Whether its GPU has work that it has not finished."""
        return self.stall.gpu not in (None, "idle")

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for other ranks. One that works beside a pending call does not."""
        stall = self.stall
        if not (stall.pending or stall.unrecorded) and (stall.queued or self.gpu_is_behind):
            return False  # it waits only for its own GPU
        on_nccl = stall.unrecorded or any(call.backend for call in stall.pending)
        if on_nccl and not stall.blocked and stall.gpu != "idle":
            return self.inactive >= BEAT_S or stall.in_torch  # a wait for a device spins
        return stall.blocked or (stall.in_torch and not self.uses_cpu)


class RankStates(dict[int, RankState]):
    """By rank."""

    EVENTS = (
        *(HeartbeatEvent, StallEvent, IssuedEvent, GroupEvent, CollectivesEvent, OverflowEvent),
        *(ExceptionEvent, SystemEvent, InstrumentFailedEvent, SwitchedOffEvent),
    )

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self.attempt = attempt
        self._by_place: dict[Place, RankState] = {}

    def see(self, process: Process, event: Event) -> None:
        if process.rank is not None:
            self._of(process.rank, process).see(event)
        elif isinstance(event, SystemEvent):
            state = self._by_place.get(process.beside(event.pid or 0))
            # A sample covers the time since the one before, which must lie in the silence too.
            if state is not None and event.time - state.process.last_time > 2 * SILENT_S:
                state.cpu_while_silent = event.values.get("cpu_percent")

    def add_missing(self) -> None:
        """Add the ranks that have logged none of `EVENTS`."""
        if len(self) < len(self.attempt.ranks):
            for rank, process in self.attempt.ranks.items():
                self._of(rank, process)

    def alive(self) -> dict[int, RankState]:
        return {rank: state for rank, state in self.items() if not state.process.ended}

    def _of(self, rank: int, process: Process) -> RankState:
        if rank not in self or self[rank].process is not process:
            self[rank] = self._by_place[process.place] = RankState(process)
        return self[rank]
