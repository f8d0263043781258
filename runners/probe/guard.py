"""Keeps a failing instrument away from the job: it warns once and turns the instrument off."""

from __future__ import annotations

import os
import signal
import traceback
from typing import Any, Callable

from . import variables
from .journal import Journal
from .log import warn


class Guard:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.switched_off = sorted(os.environ.get(variables.OFF, "").replace(",", " ").split())
        self.off = set(self.switched_off)
        self.failures: list[dict[str, Any]] = []

    def run(self, instrument: str, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if instrument in self.off:
            return None
        try:
            return action(*args, **kwargs)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.turn_off(instrument, error)
            return None

    def turn_off(self, instrument: str, error: Exception) -> None:
        """Call it while the error is being handled."""
        if instrument in self.off:  # another thread has met the same fault
            return
        self.off.add(instrument)
        reason = f"{type(error).__name__}: {error}"
        warn(f"the {instrument} instrument failed and is now off ({reason}). The job goes on.")
        failure = {"instrument": instrument, "reason": reason, "traceback": traceback.format_exc()}
        self.failures.append(failure)
        self._journal.write("instrument_failed", failure)


def is_from_signal_handler(error: Exception) -> bool:
    """The job's own handler can raise in the middle of an instrument; that error is the job's."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
