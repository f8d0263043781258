"""Runs the supervisor's side tasks so that none can harm the job, or hold up another."""

import threading
from collections.abc import Callable
from typing import TypeVar

from tracker.errors import TrackerError

T = TypeVar("T")

_RETRY_S = 5.0


class Errand:
    """Calls `action`, and turns its first failure into a warning."""

    def __init__(
        self, what: str, action: Callable[[], object], warn: Callable[[str], None]
    ) -> None:
        self._what, self._action, self._warn = what, action, warn
        self._warned = self.is_failing = False

    def __call__(self) -> None:
        self.attempt(self._action)

    def attempt(self, action: Callable[[], T]) -> T | None:
        """Call another action that is part of the same task."""
        try:
            result = action()
        except Exception as error:
            if not self._warned:
                reason = str(error) if isinstance(error, TrackerError) else repr(error)
                self._warn(f"{self._what} failed, which does not affect the job: {reason}")
            self._warned = self.is_failing = True
            return None
        self.is_failing = False
        return result


class Chore:
    """Repeats an errand in a thread of its own."""

    def __init__(self, errand: Errand, every: float, first_after: float = 0.0) -> None:
        self._errand, self._every = errand, every
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, args=(first_after,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def join(self) -> None:
        self._thread.join()

    def _repeat(self, pause: float) -> None:
        while not self._stopped.wait(pause):
            self._errand()
            pause = max(self._every, _RETRY_S) if self._errand.is_failing else self._every
