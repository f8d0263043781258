"""A run as every reader gives it, whatever its format, and the options that a reader gets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from tracker.runners.probe.events import Event, MediaEvent, UpdateEvent

if TYPE_CHECKING:  # it loads NumPy
    from tracker.logs.metric_values import MetricValues

MAX_TIME = 253_402_214_400  # the end of the year 9999, past which no date can be shown
EXIT_CODES = {"FAILED": 1, "CRASHED": 1, "KILLED": -15}  # by a run's state in MLflow or W&B
SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "evaluation", "test"}


class StepOutOfRange(ValueError):
    """The store holds steps in 64 bits."""


def check_step(step: int) -> int:
    if abs(step) >= 2**63:
        raise StepOutOfRange
    return step


class Media(MediaEvent):
    png: bytes | None = None  # an image's content, until the writer has made it a file


@dataclass(frozen=True)
class MediaFile:
    """Comes before the event that names it."""

    name: str
    content: bytes


Config = dict[str, Any]  # hyperparameters, which may turn up anywhere in a source
# An event's time is 0 where the source has none. An `UpdateEvent` gives the summary, which is
# otherwise each key's last value.
Record: TypeAlias = "Event | MetricValues | MediaFile | Config"


@dataclass(frozen=True)
class SourceRun:
    """One run of another tool."""

    tool: str
    identity: str  # the same whenever this run is read
    name: str
    records: Callable[[], Iterable[Record]]  # made anew at each call: the writer changes them
    modified: float  # when the source was last written, for records that have no time
    started_at: float = 0
    ended_at: float = 0
    exit_code: int | None = 0  # None if it was cut off
    description: UpdateEvent = field(default_factory=UpdateEvent)  # its project, tags and the like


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
