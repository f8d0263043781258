"""Compares what users name: runs in $TRACKER_DIR, and fingerprint files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracker.compare.comparison import compare_recordings
from tracker.compare.fingerprint.file import SUFFIX, read_fingerprint
from tracker.compare.recording import Recording
from tracker.compare.result import Comparison
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder, RunFolder


def compare_named(
    reference: Any,
    candidate: Any,
    mapping: Mapping[str, str] | None,
    calibration: Any,
    tolerance: float | None,
) -> Comparison:
    second = None if calibration is None else _read(calibration)
    theirs = _read(candidate)
    return compare_recordings(_read(reference, theirs), theirs, mapping, second, tolerance)


def _read(given: Any, candidate: Recording | None = None) -> Recording:
    """A run's name comes before a file's, unless it is plainly a file's."""
    if isinstance(given, RunFolder):
        return Recording.read(given, candidate)
    name = os.fspath(given) if isinstance(given, os.PathLike) else str(getattr(given, "id", given))
    if isinstance(given, os.PathLike) or name.lower().endswith(SUFFIX):
        return read_fingerprint(Path(name))
    from tracker.store import Store  # duckdb is slow to import

    try:
        folder = Store(DataFolder.from_environment()).resolve(name)
    except UsageError:
        if os.path.isfile(name):
            return read_fingerprint(Path(name))
        raise
    return Recording.read(folder, candidate)
