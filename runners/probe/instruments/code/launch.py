"""What the supervisor found as it launched the job, which it hands to the process that records.

So the diff is of the job's start, git never runs inside the job, and it is stored once however many
nodes there are. The file is empty until the supervisor has finished.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import NamedTuple

from ... import variables
from ...events import DiffEvent, SourceFile
from ...trials.sweep import SweepSettings, marks_of

_MAX_WAIT_S = 10.0


class Launch(NamedTuple):
    diff: DiffEvent | None = None
    files: tuple[SourceFile, ...] = ()  # that the whole command names, by their absolute paths

    def write(self, path: str) -> None:
        fields = [self.diff and self.diff.as_dict(), [file.as_dict() for file in self.files]]
        with contextlib.suppress(OSError):  # a full disk, which the logs report
            with open(f"{path}.{os.getpid()}", "w") as file:
                json.dump(fields, file)
            os.replace(file.name, path)


def launch_path(first_run: str, launch: int) -> str:
    return os.path.join(marks_of(first_run), f"code-{launch}")


def handed_over(wait: bool) -> Launch | None:
    """None while the supervisor is still at it."""
    if variables.SWEEP not in os.environ:
        return Launch()
    settings, deadline = SweepSettings.from_environment(), time.monotonic() + _MAX_WAIT_S
    try:
        path = launch_path(settings.first[0], settings.launch)
        while not os.path.getsize(path):
            if not wait or time.monotonic() > deadline:
                return None
            time.sleep(0.02)
        with open(path) as file:
            diff, files = json.load(file)
    except OSError:  # this host has no supervisor
        return Launch()
    if diff is not None:
        changed = [SourceFile(**one) for one in diff.get("files", ())]
        diff = DiffEvent(commit=diff["commit"], files=changed)
    return Launch(diff, tuple(SourceFile(**one) for one in files))
