"""What a detector implements, and what it declares about the kinds of finding that it reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tracker.analysis.findings import Finding
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.analysis.topology.inference import Topology
from tracker.runners.probe.events import Event


@dataclass(frozen=True)
class FindingKind:
    name: str  # as in `Finding.kind`
    # A sentence each, for the table in docs/findings.md.
    meaning: str
    remedy: str
    # The kinds that it can follow from, the nearest cause first.
    causes: tuple[str, ...] = ()
    # The ranks come to a halt, so the finding is resolved once a restart trains again.
    stops_job: bool = False
    # If a damaged log may have lost some of these, the finding is no longer an alarm.
    needs_all: Literal["events", "steps"] | None = None


class Detector:
    """Folds one attempt into bounded state.

    A log's events arrive in order, but logs interleave differently live and in a rebuild, and a
    detector's last word must be the same in both.
    """

    KINDS: tuple[FindingKind, ...] = ()
    EVENTS: tuple[type[Event], ...] = ()  # the exact types that `see_event` is given
    # Workers that train at their own pace, as in Hogwild, get a detector each unless this is set.
    WHOLE_ATTEMPT = False

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.found: list[Finding] = []  # enough for findings that are final when they are made

    def see_event(self, process: Process, event: Event) -> None:
        """An event of one of the attempt's ranks, of a driver or of the supervisor."""

    def see_step(self, step: AlignedStep) -> None:
        """The next iteration, once every rank has reported it or never will."""

    def findings(self, now: float) -> Iterable[Finding]:
        """All that it has found so far, not only the new. `now` is the reader's clock."""
        return self.found

    def not_checked(self) -> Iterable[str]:
        """What it could not check. Each completes "Not checked: ..."."""
        return ()


class TopologyDetector(Detector):
    """A detector that needs to know which ranks are replicas. The topology sees each step first."""

    def __init__(self, attempt: Attempt, topology: Topology) -> None:
        super().__init__(attempt)
        self.topology = topology
