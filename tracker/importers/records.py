"""What every reader makes of its source."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

LAST_TIME = 253_402_214_400  # the end of the year 9999, past which no date can be shown
EXIT_CODES = {"FAILED": 1, "CRASHED": 1, "KILLED": -15}  # by a run's state in MLflow or W&B
SPLITS = frozenset(
    {"train", "training", "val", "valid", "validation", "dev", "eval", "evaluation", "test"}
)


@dataclass(frozen=True, slots=True)
class Scalars:
    """Numbers logged together."""

    step: int | None
    time: float | None
    values: dict[str, float]


@dataclass(frozen=True, slots=True)
class Media:
    """A text, histogram or image. `fields` are those of its `media` event."""

    step: int | None
    time: float | None
    key: str
    kind: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    png: bytes | None = None


@dataclass(frozen=True, slots=True)
class Config:
    """Hyperparameters, which may turn up anywhere in a source."""

    values: Mapping[str, Any]


Record = Scalars | Media | Config


@dataclass(frozen=True)
class SourceRun:
    """One run of another tool."""

    tool: str
    identity: str  # the same whenever this run is read
    name: str
    records: Callable[[], Iterable[Record]]  # each call reads them again
    # When the source was last written, for records that do not say when they were.
    modified: float
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int = 0
    description: Mapping[str, Any] = field(default_factory=dict)  # more fields of `run`


@dataclass(frozen=True)
class Options:
    """The options of `tracker import`."""

    name: str | None = None
    project: str | None = None
    tags: tuple[str, ...] = ()
    step_column: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class Reading:
    """What a reader is told, and how it tells what it left out and how many bytes it has read."""

    options: Options
    note: Callable[[str], None]
    advance: Callable[[int], None]

    def quietly(self) -> "Reading":
        """For a look at what will be read again."""
        return Reading(self.options, note=lambda _: None, advance=lambda _: None)


@dataclass(frozen=True)
class Imported:
    """What an import did to one run."""

    run_id: str
    name: str
    new: bool
    changed: bool
    added: int  # values, or for an archive logs
    unit: str = "value"
