"""Decides when to say that part of the job is not being recorded.

Launchers and tools often run isolated while the ranks do not, so a process without the probe is
worth a word only if it acts like a rank, or if nothing else is recorded either.
"""

from collections.abc import Iterable

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.runners.process.reach import Unreached

_RANK_PATIENCE_S = 10.0  # for a process that starts recording by itself, with `tracker.init`
_PATIENCE_S = 40.0


class BlindSpots:
    """Gives one warning at most."""

    def __init__(self, obstacle: str | None = None, is_shipped: bool = False) -> None:
        """`obstacle` is what the command line alone shows, should the job end before a look."""
        self._obstacle, self._is_shipped = obstacle, is_shipped
        self._suspects: dict[int, Unreached] = {}
        self._first_seen: dict[int, float] = {}
        self._last_seen: dict[int, float] = {}
        self._missing_since: float | None = None
        self._warned = False

    def see(self, processes: Iterable[Unreached], now: float) -> None:
        for process in processes:
            if process.uses_torch:
                self._suspects[process.pid] = process
                self._first_seen.setdefault(process.pid, now)
                self._last_seen[process.pid] = now

    def warning(self, run: Assessment, now: float, over: bool = False) -> str | None:
        if self._warned:
            return None
        message = self._unreached(run, over) or self._missing(run, now)
        if message is None and over and self._obstacle and not run.members:
            message = f"recording was off: {self._obstacle}"
        self._warned = message is not None
        return message

    def _unreached(self, run: Assessment, over: bool) -> str | None:
        pids = {member.pid for member in run.members}
        ranks = {member.rank for member in run.members} - {None}
        complete = bool(ranks) and len(ranks) >= run.world_size

        def is_due(process: Unreached) -> bool:
            waited = self._last_seen[process.pid] - self._first_seen[process.pid]
            if process.pid in pids or process.rank in ranks or complete:
                return False
            if process.communicates or process.rank is not None:
                return over or waited > _RANK_PATIENCE_S
            return not pids and (over or waited > _PATIENCE_S)

        due = list(filter(is_due, self._suspects.values()))
        if not due:
            return None
        known = [process.rank for process in due if process.rank is not None]
        who = phrases.ranks(known) if known else f"process {due[-1].pid}"
        return f"recording is off in {who}: {due[-1].reason}"

    def _missing(self, run: Assessment, now: float) -> str | None:
        """Ranks that cannot be seen from here, as on another host or in a container."""
        recorded = {member.rank for member in run.members if member.attempt == run.attempts - 1}
        missing = set(range(run.world_size)) - recorded
        # Shipped logs may only be late. The coverage names their ranks until they come.
        if not missing or not run.updates or run.ended_at is not None or self._is_shipped:
            self._missing_since = None
            return None
        if self._missing_since is None:
            self._missing_since = now
        if now - self._missing_since < _PATIENCE_S:
            return None
        return (
            f"nothing has been recorded from {phrases.ranks(missing)} of {run.world_size}. Each "
            "rank needs the PYTHONPATH and TRACKER_RUN_FOLDER that tracker sets, and must be able "
            "to write in the data folder."
        )
