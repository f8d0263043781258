"""The interface that every detector implements."""

from collections.abc import Iterable

from tracker.analysis.findings import Finding
from tracker.analysis.state import AlignedStep, Attempt, Process
from tracker.runners.probe.events import Event


class Detector:
    """Folds one attempt into bounded state.

    A log's events arrive in order, but logs interleave differently live and in a rebuild, and a
    detector's last word must be the same in both.
    """

    EVENTS: tuple[type[Event], ...] = ()  # the types that `see_event` is given

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    def see_event(self, process: Process, event: Event) -> None:
        """An event of one of the attempt's ranks, of a driver or of the supervisor."""

    def see_step(self, step: AlignedStep) -> None:
        """The next iteration, once every rank has reported it or never will."""

    def findings(self, now: float) -> Iterable[Finding]:
        """All that it has found so far, not only the new. `now` is the reader's clock."""
        return ()

    def not_checked(self) -> Iterable[str]:
        """Sentences for the coverage."""
        return ()
