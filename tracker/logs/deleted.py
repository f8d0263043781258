"""Remembers which runs were deleted, so that a storage that still has them brings none back."""

import contextlib
from pathlib import Path

from tracker.logs.folder import RunFolder


def mark_deleted(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):  # a full disk must not stop a deletion
        _mark(folder).parent.mkdir(exist_ok=True)
        _mark(folder).touch()


def was_deleted(folder: RunFolder) -> bool:
    return _mark(folder).exists() and not folder.logs()


def _mark(folder: RunFolder) -> Path:
    return folder.path.parents[1] / "deleted" / folder.id
