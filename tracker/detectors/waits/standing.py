"""Where each rank stands, as far as its heartbeats and stalls have said."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tracker.analysis.state import Attempt, Place, Process
from tracker.detectors.waits.calls import Call
from tracker.runners.probe.events import Event
from tracker.runners.probe.instruments.heartbeat import BEAT_S, BUSY_SHARE, TICK_S

SILENT_S = 3 * BEAT_S
RECENT_CALLS = 8
STEPS_AFTER_TIMEOUT = 2  # an abort frees the stream, so a rank may yet finish its step

EVENTS = (
    *("heartbeat", "stall", "issued", "group", "collectives", "overflow", "exception"),
    *("system", "instrument_failed", "switched_off"),
)


@dataclass(eq=False)
class Standing:
    process: Process
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    issued: dict[str, int] = field(default_factory=dict)  # calls, by group or channel
    recent: deque[Call] = field(default_factory=lambda: deque(maxlen=RECENT_CALLS))
    overflows: deque[int] = field(default_factory=lambda: deque(maxlen=8))
    progress: int = 0
    failed: bool = False
    has_pulse: bool = True
    is_known: bool = True  # whether anything says where it stood
    timed_out: bool = False  # a call of its own has reached NCCL's timeout
    outside_cpu: float | None = None  # percent, as the supervisor measured it in its silence
    _beat: Event = field(default_factory=dict)
    _stall: Event = field(default_factory=dict)
    _beats_since_stall: int = 0

    def see(self, event: Event) -> None:
        self.progress = event.get("progress", self.progress)
        self.issued.update(event.get("issued", {}))
        match event["type"]:
            case "heartbeat":
                self._beat = event
                self._beats_since_stall += 1
                self.timed_out |= self.timeout is not None
            case "stall":
                self._stall, self._beats_since_stall = event, 0
            case "group":
                self.groups[event["name"]] = tuple(event["ranks"])
            case "collectives":
                self.recent.extend(map(Call.from_entry, event["entries"][-RECENT_CALLS:]))
            case "overflow" if event["found"]:
                self.overflows.append(event["step"])
            case "exception":
                self.failed = True
            case "instrument_failed":  # without steps, a job that trains shows no progress
                self.has_pulse &= event["instrument"] not in ("heartbeat", "steps")
            case "switched_off":
                self.has_pulse &= "heartbeat" not in event["instruments"]

    def _if_current(self, event: Event) -> Event:
        is_current = event.get("progress") == self.progress and event["step"] > self.process.steps
        return event if is_current and not self.process.ended else {}

    @property
    def beat(self) -> Event:
        """Empty once there has been progress since."""
        return self._if_current(self._beat)

    @property
    def stall(self) -> Event:
        """Empty once there has been progress since."""
        return self._if_current(self._stall)

    @property
    def is_settled(self) -> bool:
        """A later heartbeat has found the rank as its stall describes it."""
        return bool(self.stall) and self._beats_since_stall > 1

    @property
    def step(self) -> int:
        on_device = self.process.steps + 1  # a step is logged once the device has finished it
        return on_device if self.gpu_is_behind else int(self.beat.get("step", on_device))

    @property
    def site(self) -> str | None:
        return self.beat.get("site")

    @property
    def stack(self) -> list[dict[str, Any]]:
        return list(self.stall.get("stack", ()))

    @property
    def is_busy(self) -> bool:
        return bool(self.beat.get("cpu", 0) >= BUSY_SHARE)

    @property
    def still(self) -> float:
        """Seconds since it last showed a sign of getting anywhere."""
        return 0.0 if self.beat.get("interactive") else float(self.beat.get("still", 0))

    @property
    def is_moving(self) -> bool:
        return self.still < min(BEAT_S, self.beat.get("idle", 0) / 4) or not self.beat.get("idle")

    def silence(self, now: float) -> float:
        """Seconds without a word, or 0 while that is no longer than usual."""
        quiet = self.process.quiet(now)
        return quiet if quiet > SILENT_S and not self.process.ended else 0.0

    def idle(self, now: float) -> float:
        """Seconds without progress. Each part is measured on one clock."""
        return float(self.beat.get("idle", 0)) + self.silence(now)

    def overflowed(self, step: int | None) -> bool:
        last = self.process.last_step
        return step in self.overflows or bool(last and last.number == step and last.overflow)

    def reached(self, channel: str) -> int:
        """Its last call there, short of those that its GPU has not come to."""
        stalled_at: int = self._stall.get("reached", {}).get(channel, 0)
        issued = max(stalled_at, self.issued.get(channel, 0))
        queued: int | None = self.stall.get("queued", {}).get(channel)
        return min(issued, queued - 1) if queued else issued

    @property
    def timeout(self) -> float | None:
        """NCCL's timeout, if a call that it waits for will reach it before the next heartbeat."""
        due, seconds = self.stall.get("timeout", (math.inf, None))
        return seconds if self.beat.get("time", 0.0) >= due - BEAT_S - TICK_S else None

    @property
    def gpu_is_behind(self) -> bool:
        """Whether its GPU has work that it has not finished."""
        return self.stall.get("gpu", "idle") != "idle"

    @property
    def pending(self) -> list[Call]:
        return [Call.from_entry(entry) for entry in self.stall.get("pending", ())]

    @property
    def is_held(self) -> bool:
        """Whether it stands in a wait. One that works beside an incomplete call does not."""
        stall = self.stall
        pending = stall.get("pending", ())
        if not pending and ("queued" in stall or self.gpu_is_behind) and "unrecorded" not in stall:
            return False  # for no other rank, that is
        on_nccl = "unrecorded" in stall or any("backend" in entry for entry in pending)
        if on_nccl and "blocked" not in stall and stall.get("gpu") != "idle":
            return self.still >= BEAT_S or "in_torch" in stall  # a wait for a device spins
        return "blocked" in stall or ("in_torch" in stall and not self.is_busy)


class Standings(dict[int, Standing]):
    """By rank."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self._attempt = attempt
        self._by_place: dict[Place, Standing] = {}

    def see(self, process: Process, event: Event) -> None:
        if process.rank is not None:
            standing = self._of(process.rank, process)
            standing.see(event)
            standing.outside_cpu = None
        elif event["type"] == "system":
            found = self._by_place.get(process.beside(event.get("pid", 0)))
            # Its measure reaches back to the sample before, which must lie in the silence too.
            if found is not None and event["time"] - found.process.last_time > 2 * SILENT_S:
                found.outside_cpu = event["values"].get("cpu_percent")

    def complete(self) -> None:
        """Add the ranks that have had nothing to say."""
        if len(self) < len(self._attempt.ranks):
            for rank, process in self._attempt.ranks.items():
                self._of(rank, process)

    def _of(self, rank: int, process: Process) -> Standing:
        if rank not in self or self[rank].process is not process:
            self[rank] = self._by_place[process.place] = Standing(process)
        return self[rank]
