"""Tells the job's owner of a problem once, however often the job runs into it."""

from tracker.analysis.phrases import printable
from tracker.runners.probe.log import warn

_MOST = 50  # keys that differ at every step must not flood the terminal
_told: set[str] = set()


def warn_once(subject: str, message: str) -> None:
    if subject not in _told and len(_told) < _MOST:
        _told.add(subject)
        warn(printable(message))
