"""Warns the job's owner on stderr, without flooding it."""

from tracker.analysis.phrases import printable
from tracker.runners.probe import log

_MAX_WARNINGS = 50  # a job may log under a new key at every step
_warned: set[str] = set()


def warn(message: str) -> None:
    log.warn(printable(message))


def warn_once(subject: str, message: str) -> None:
    if subject not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(subject)
        warn(message)
