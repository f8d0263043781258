"""What every detector may read: the processes of an attempt and what the supervisor saw."""

from dataclasses import dataclass, field
from typing import Any

from tracker.logs.reader import Event
from tracker.logs.records import Step, Table


@dataclass(eq=False)
class Process:
    """The writer of one log, as far as it has been read."""

    log: str
    role: str
    host: str
    pid: int
    parent: int | None
    started: float
    rank: int | None = None
    attempt: int = 0
    world_size: int = 1
    # When its log last grew, by the reader's clock. `last_time` is by the writer's.
    heard_at: float = 0.0
    last_time: float = 0.0
    device: str | None = None
    table: Table = field(default_factory=Table)
    settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    last_step: Step | None = None
    # It wrote `exit` or `handover`, or the supervisor saw it end. A signal n gives the code -n.
    ended: bool = False
    exit_code: int | None = None

    @property
    def steps(self) -> int:
        return self.last_step.number if self.last_step else 0


@dataclass(eq=False)
class RunState:
    """What the attempts of a run share."""

    settings: dict[str, Any] = field(default_factory=dict)
    supervisor: Process | None = None
    drivers: list[Process] = field(default_factory=list)
    attempts: dict[int, "Attempt"] = field(default_factory=dict)
    # The supervisor's `signal`, `kill` and `ended` events.
    signals: list[Event] = field(default_factory=list)
    kill: Event | None = None
    ended: Event | None = None
    saved: set[str] = field(default_factory=set)  # the paths of its checkpoints
    # Nothing more will be written: the supervisor said so, or every process is gone.
    over: bool = False


@dataclass(eq=False)
class Attempt:
    number: int
    run: RunState
    world_size: int = 1
    ranks: dict[int, Process] = field(default_factory=dict)

    @property
    def over(self) -> bool:
        return self.run.over or (
            len(self.ranks) >= self.world_size and all(p.ended for p in self.ranks.values())
        )


@dataclass(frozen=True)
class AlignedStep:
    """The same iteration on every rank that reached it. Step 0 is the baseline."""

    number: int
    ranks: dict[int, Step]
