"""Everything that the detectors conclude about one run."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from tracker.analysis.alerts import Alert
from tracker.analysis.description import Description
from tracker.analysis.findings import Finding
from tracker.runners.probe.log import spell_non_finite

_RANK_LISTS = ("ranks", "updating_ranks")  # of a `Whole`


class Status(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    KILLED = "killed"
    LOST = "lost"
    HUNG = "hung"


@dataclass(frozen=True)
class Placement:
    """What one parameter is on some ranks, and why it is taken to be that."""

    attempt: int
    model: str
    parameter: str
    role: str  # "copy", "shard", "tied", "single" or "unknown"
    reason: str
    groups: list[list[int]]  # each inner list: ranks whose values must be equal


@dataclass(frozen=True)
class Whole:
    """A parameter of the whole model, and the ranks whose shards make it up."""

    attempt: int
    model: str
    parameter: str
    stage: int | None  # only where several pipeline stages use this name
    ranks: list[int]  # one for each shard of its weights
    updating_ranks: list[int]  # one for each shard of its gradient and its update
    trainable: bool
    note: str | None


@dataclass(frozen=True)
class Coverage:
    """What was checked in the last attempt, and what was not."""

    ranks_expected: int = 0
    ranks_recorded: int = 0
    steps_compared: int = 0
    parameters: int = 0
    parameters_compared: int = 0
    not_checked: list[str] = field(default_factory=list)  # a sentence each


@dataclass(frozen=True)
class Compared:
    """Steps at which some ranks' weights were compared with their replicas'."""

    attempt: int
    ranks: list[int]
    first: int  # counted from the attempt's start
    last: int
    every: int


@dataclass(frozen=True)
class Member:
    """One process of the job."""

    log: str
    attempt: int
    rank: int | None
    host: str
    pid: int
    device: str | None
    steps: int  # its own updates
    exit_code: int | None
    job_step: int = 0  # where that brought the job
    inference: bool = False  # it only runs a model, while others train


@dataclass(frozen=True)
class Assessment:
    run_id: str
    description: Description
    status: Status
    ended_at: float | None  # None while the run may still grow
    exit_code: int | None
    attempts: int
    world_size: int  # this and the layout are the last attempt's
    steps: int  # by the job's own count, which carries on over a restart
    final_loss: float | None
    layout: str  # such as "dp2 × tp2 × pp2"
    coverage: Coverage
    findings: tuple[Finding, ...]  # root cause first
    placements: tuple[Placement, ...]
    members: tuple[Member, ...]
    compared: tuple[Compared, ...] = ()
    final_losses: dict[str, float] = field(default_factory=dict)  # where models take turns
    loss_key: str | None = None  # the metric that is the loss of a run that only logs
    updates: int = 0  # those that the probe saw in the last attempt
    starts: tuple[tuple[int, int], ...] = ()  # each attempt, and the job's steps before it
    alerts: tuple[Alert, ...] = ()  # oldest first
    wholes: tuple[Whole, ...] = ()
    # Each attempt, and one rank for each part of its steps' data.
    data_ranks: tuple[tuple[int, list[int]], ...] = ()

    def to_json(self) -> dict[str, Any]:
        import msgspec  # not at the top: `tracker runs` would load it for nothing

        rest = replace(self, description=Description(), findings=())
        rest = replace(rest, placements=(), wholes=(), members=())
        data = msgspec.to_builtins(rest) | {"description": self.description.to_json()}
        # Most parameters have the same ranks, so each list of them is written once.
        lists = _RankLists()
        placements = [
            vars(row) | {"groups": list(map(lists.number, row.groups))} for row in self.placements
        ]
        wholes = [
            vars(row) | {name: lists.number(getattr(row, name)) for name in _RANK_LISTS}
            for row in self.wholes
        ]
        # These grow with the ranks, and hold no float that needs spelling.
        plain = {"placements": placements, "wholes": wholes, "rank_lists": list(lists.numbers)}
        plain["members"] = msgspec.to_builtins(self.members)
        findings = [finding.to_json() for finding in self.findings]
        return spell_non_finite(data) | {"findings": findings} | plain

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        import msgspec

        if "starts" not in data:
            raise ValueError("This assessment is of an earlier version, and must be derived again.")
        # Not strict, so that the strings `NaN` and `Infinity` are read as floats.
        apart: dict[str, object] = {"description": {}, "placements": (), "wholes": ()}
        run = msgspec.convert(data | apart, cls, strict=False)
        lists = msgspec.convert(data.get("rank_lists", ()), list[list[int]])

        def ranks(stored: Any) -> Any:  # earlier versions wrote each list in its place
            return lists[stored] if isinstance(stored, int) else stored

        placements = (
            Placement(**row | {"groups": list(map(ranks, row["groups"]))})
            for row in data["placements"]
        )
        wholes = (
            Whole(**row | {name: ranks(row[name]) for name in _RANK_LISTS})
            for row in data.get("wholes", ())
        )
        description = Description.from_json(data["description"])
        return replace(
            run, description=description, placements=tuple(placements), wholes=tuple(wholes)
        )


class _RankLists:
    def __init__(self) -> None:
        self.numbers: dict[tuple[int, ...], int] = {}
        self._by_id: dict[int, int] = {}

    def number(self, ranks: list[int]) -> int:
        if id(ranks) not in self._by_id:
            self._by_id[id(ranks)] = self.numbers.setdefault(tuple(ranks), len(self.numbers))
        return self._by_id[id(ranks)]
