"""Runs the supervisor's side tasks so that none can hold up the job, or another task."""

import threading
from collections.abc import Callable

from tracker.errors import TrackerError


class Chore:
    """Calls `action` now and then in a thread. A failure is reported once, and it tries again."""

    def __init__(
        self,
        what: str,
        action: Callable[[], object],
        warn: Callable[[str], None],
        every: float,
        first_after: float = 0.0,
    ) -> None:
        self._what, self._action, self._warn = what, action, warn
        self._every, self._first_after = every, first_after
        self._warned = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=what, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, wait: bool = True) -> None:
        self._stopped.set()
        if wait and self._thread.is_alive():
            self._thread.join()

    def run_once(self) -> bool:
        try:
            self._action()
        except Exception as error:
            if not self._warned:
                self._warned = True
                reason = str(error) if isinstance(error, TrackerError) else repr(error)
                self._warn(f"{self._what} failed, which does not affect the job: {reason}")
            return False
        return True

    def _repeat(self) -> None:
        pause = self._first_after
        while not self._stopped.wait(pause):
            pause = self._every if self.run_once() else max(self._every, 5.0)
