"""What every detector may read: the processes of an attempt and what the supervisor saw."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tracker.analysis.final_loss import Losses
from tracker.analysis.job_steps import JobSteps
from tracker.analysis.run_history import RunHistory
from tracker.analysis.step_count import StepCount
from tracker.analysis.steps import Step, Table
from tracker.runners.probe.events import EndedEvent, KillEvent, RunSettings, SignalEvent

# Logs that are shipped every few seconds are late after this long.
LATE_S = 20.0

_NO_TABLE = Table()

Place = tuple[str, str, int]  # a node's key, a host and a pid


@dataclass(eq=False)
class Node:
    """One supervisor and what it started. A plain run has one, whose key is empty."""

    key: str = ""
    supervisor: "Process | None" = None
    launch: int = 0  # shared by the nodes that were started together
    within: str | None = None  # the key of the supervisor around its `srun`
    expected: int = 0  # nodes in its launch, where that is known
    is_shipped: bool = False
    has_ranks: bool = False
    signals: list[SignalEvent] = field(default_factory=list)
    kill: KillEvent | None = None
    ended: EndedEvent | None = None
    # The times of its last two heartbeats. All that it wrote before them has come.
    heartbeats: tuple[float, float] = (0.0, 0.0)
    is_cut_off: bool = False  # it could not reach the storage
    # The time of its last event, as of when another supervisor gave it up.
    given_up_after: float = float("-inf")

    @property
    def host(self) -> str:
        return self.supervisor.host if self.supervisor else ""

    @property
    def has_vanished(self) -> bool:
        """Any later event from it undoes this."""
        last = self.supervisor
        return last is not None and not self.ended and last.last_time <= self.given_up_after

    def is_late(self, now: float) -> bool:
        """Whether it may have written much that has yet to come."""
        if self.supervisor is None:
            return bool(self.key)
        is_due = self.is_shipped and not (self.ended or self.has_vanished)
        return is_due and now - self.supervisor.heard_at > LATE_S


def first_kill(nodes: Iterable[Node]) -> KillEvent | None:
    return next((node.kill for node in nodes if node.kill), None)


def exit_code(nodes: Iterable[Node]) -> int | None:
    """The first that is not 0, or None while no node has ended."""
    codes = [node.ended.code for node in nodes if node.ended]
    return next(filter(None, codes), 0) if codes else None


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
    group: int = 0  # its rank, if it is a worker that trains at its own pace; see `Attempt.group`
    node: Node = field(default_factory=Node)
    # When its log last grew, by the reader's clock. `last_time` is by the writer's.
    heard_at: float = 0.0
    last_time: float = 0.0
    device: str | None = None
    table: Table = _NO_TABLE
    settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    last_step: Step | None = None
    count: StepCount = field(default_factory=StepCount)
    losses: Losses = field(default_factory=Losses)
    # It wrote `exit` or `handover`, or the supervisor saw it end. A signal n gives the code -n.
    ended: bool = False
    exit_code: int | None = None
    was_dismissed: bool = False  # its work was done, so how it was then ended says nothing
    runs_model_since: float | None = None  # when it first called a model that it does not train

    @property
    def steps(self) -> int:
        return self.last_step.number if self.last_step else 0

    @property
    def is_inference(self) -> bool:
        """It runs a model and trains none, as one that generates rollouts does."""
        return self.runs_model_since is not None and self.last_step is None

    def beside(self, pid: int) -> Place:
        """Names a process that this one knows by its pid. Pods reuse host names and pids."""
        return self.node.key, self.host, pid

    @property
    def place(self) -> Place:
        return self.beside(self.pid)

    def quiet(self, now: float) -> float:
        """Seconds since it last wrote. Time that its log spends on the way does not count."""
        node = self.node
        if node.is_shipped and node.host == self.host and not node.has_vanished:
            # The earlier heartbeat: after a suspension, the first may come before the ranks wake.
            return node.heartbeats[0] - self.last_time
        return now - self.heard_at


@dataclass(eq=False)
class RunState:
    """What the attempts of a run share."""

    settings: RunSettings = field(default_factory=RunSettings)
    nodes: dict[str, Node] = field(default_factory=dict)
    drivers: list[Process] = field(default_factory=list)
    attempts: dict[int, "Attempt"] = field(default_factory=dict)
    saved: set[str] = field(default_factory=set)  # the paths of its checkpoints
    history: RunHistory = field(default_factory=RunHistory)
    # Nothing more will be written: the supervisor said so, or every process is gone.
    over: bool = False
    unwritable_at: float = float("-inf")  # when a log was last seen to take no more events

    @property
    def latest_launch(self) -> list[Node]:
        supervised = [node for node in self.nodes.values() if node.supervisor]
        launch = max((node.launch for node in supervised), default=0)
        return self.with_outer(node for node in supervised if node.launch == launch)

    def with_outer(self, nodes: Iterable[Node]) -> list[Node]:
        """These nodes and the supervisors around them, in the order of their keys."""
        keys = {key for node in nodes for key in (node.key, node.within) if key is not None}
        return [self.nodes[key] for key in sorted(keys & self.nodes.keys())]

    @property
    def last_to_train(self) -> "Attempt":
        """A driver may start its workers once more, only to test or predict."""
        return max(self.attempts.values(), key=lambda one: (one.has_trained, one.number))


@dataclass(eq=False)
class Attempt:
    number: int
    run: RunState
    world_size: int = 1
    ranks: dict[int, Process] = field(default_factory=dict)
    is_mixed: bool = False  # two nodes gave the same rank, so they ran different jobs
    # Call it with a rank's own number for a step, for the number that people read.
    job_step: JobSteps = field(default_factory=JobSteps)
    _groups: dict[int, "Attempt"] = field(default_factory=dict)

    def group(self, key: int) -> "Attempt":
        """The attempt as some of its ranks see it: those that train in step with each other."""
        if key not in self._groups:
            self._groups[key] = Attempt(self.number, self.run, job_step=self.job_step)
        return self._groups[key]

    def add(self, rank: int, process: Process) -> None:
        group = self.group(process.group)
        group.is_mixed |= group.ranks.get(rank, process).node is not process.node
        group.ranks[rank], group.world_size = process, process.world_size
        self.ranks[rank] = process
        self.is_mixed |= group.is_mixed
        self.world_size = max(self.group(0).world_size, max(self._groups) + 1)

    @property
    def nodes(self) -> list[Node]:
        """Those of its ranks, and those started with them on which no rank was ever seen."""
        own = {process.node for process in self.ranks.values()}
        if not own:
            return self.run.latest_launch if self.number == max(self.run.attempts) else []
        launches = {node.launch for node in own if node.supervisor}
        idle = (n for n in self.run.nodes.values() if n.launch in launches and not n.has_ranks)
        return self.run.with_outer([*own, *idle])

    @property
    def is_superseded(self) -> bool:
        """Whether the job has been started again since."""
        if self.number < max(self.run.attempts):
            return True
        launches = [node.launch for node in self.nodes if node.supervisor]
        return bool(launches) and max(launches) < max(n.launch for n in self.run.latest_launch)

    @property
    def has_trained(self) -> bool:
        return any(process.steps for process in self.ranks.values())

    @property
    def inference(self) -> list[Process]:
        """The ranks, and the processes with no rank, that only run a model while others train."""
        trainers = [one for one in self.ranks.values() if one.last_step]
        if not trainers or (len(trainers) == len(self.ranks) and not self.run.drivers):
            return []
        start, end = min(one.started for one in trainers), max(one.last_time for one in trainers)
        beside = (
            one
            for one in self.run.drivers
            if start <= one.last_time and (one.runs_model_since or end) < end
        )
        return [one for one in (*self.ranks.values(), *beside) if one.is_inference]

    @property
    def step_under_way(self) -> int:
        """That of the slowest rank that trains."""
        return min((one.steps for one in self.ranks.values() if one.last_step), default=0) + 1

    @property
    def kill(self) -> KillEvent | None:
        return first_kill(self.nodes)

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

    def have_unequal_gradients(self, ranks: Iterable[int]) -> bool:
        """As far as these ranks' records show."""
        digests = {self.ranks[rank].gradients_digest for rank in ranks if rank in self.ranks}
        return len(digests - {None}) > 1
