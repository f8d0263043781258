"""Runs the supervisor's side work so that no part of it can harm the job, or hold up another."""

import threading
from collections.abc import Callable
from typing import Self, TypeVar

from tracker.errors import TrackerError

T = TypeVar("T")
Warn = Callable[[str], None]

_RETRY_S = 5.0


class Task:
    """Calls functions, and turns the first failure into a warning."""

    def __init__(self, name: str, warn: Warn) -> None:
        self._name, self._warn = name, warn
        self._has_warned = self.is_failing = False
        self._stopped = threading.Event()

    def run(self, action: Callable[[], T]) -> T | None:
        try:
            result = action()
        except Exception as error:
            if not self._has_warned:
                reason = str(error) if isinstance(error, TrackerError) else repr(error)
                self._warn(f"{self._name} failed, which does not affect the job: {reason}")
            self._has_warned = self.is_failing = True
            return None
        self.is_failing = False
        return result

    def start(self, action: Callable[[], object], every: float = 0, after: float = 0) -> Self:
        """Run it in a thread: once, or with pauses of `every` seconds until `stop`."""

        def repeat(pause: float) -> None:
            while not self._stopped.wait(pause):
                self.run(action)
                if not every:
                    return
                pause = max(every, _RETRY_S) if self.is_failing else every

        self._thread = threading.Thread(target=repeat, args=(after,), daemon=True)
        self._thread.start()
        return self

    def stop(self) -> None:
        self._stopped.set()

    def join(self, timeout: float | None = None) -> bool:
        """Whether its thread has ended."""
        self._thread.join(timeout)
        return not self._thread.is_alive()
