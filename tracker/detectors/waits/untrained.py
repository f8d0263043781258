"""A job that trains nothing, such as one that only evaluates, has no step to fail at."""

from dataclasses import replace

from tracker.analysis.findings import Finding
from tracker.analysis.state import Attempt
from tracker.runners.probe.events import Event


class Untrained:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._has_optimizer: dict[int, bool] = {}  # by rank, as of its latest call

    def see_call(self, rank: int, event: Event) -> None:
        self._has_optimizer[rank] = not event.get("no_optimizer")

    def placed(self, finding: Finding) -> Finding:
        has_stepped = any(process.last_step for process in self._attempt.ranks.values())
        if has_stepped or not self._has_optimizer or any(self._has_optimizer.values()):
            return finding
        return replace(finding, step=None)
