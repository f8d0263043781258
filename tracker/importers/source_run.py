"""A run as every reader gives it, whatever its format, and the options that a reader gets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_TIME = 253_402_214_400  # the end of the year 9999, past which no date can be shown
EXIT_CODES = {"FAILED": 1, "CRASHED": 1, "KILLED": -15}  # by a run's state in MLflow or W&B
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "evaluation", "test"}


@dataclass(slots=True)
class Scalars:
    """Numbers logged together."""

    step: int | None
    time: float | None
    values: dict[str, float]


@dataclass(slots=True)
class Media:
    """A text, histogram or image."""

    step: int | None
    time: float | None
    key: str
    kind: str
    text: str | None = None
    edges: list[float] | None = None
    counts: list[float] | None = None
    png: bytes | None = None


@dataclass(slots=True)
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
    modified: float  # when the source was last written, for records that have no time
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int = 0
    project: str | None = None
    notes: str | None = None
    tags: Sequence[str] = ()
    provenance: dict[str, Any] = field(default_factory=dict)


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
class ImportContext:
    options: Options = Options()
    note: Callable[[str], None] = lambda _: None  # tells the user what was left out or assumed
    advance: Callable[[int], None] = lambda _: None  # counts the bytes read

    def silent(self) -> "ImportContext":
        """For a first pass over something that will be read again."""
        return ImportContext(self.options)
