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
from ...events import DiffEvent, Event, SourceFile, SourcesEvent
from ...trials.sweep import SweepSettings, marks_of
from .files import OTHERS, may_decline
from .project import Project

_MAX_WAIT_S = 10.0
_ONLY_NAMED = "the job ended before it had recorded those that its command does not name"


class Launch(NamedTuple):
    diff: DiffEvent | None = None
    files: tuple[SourceFile, ...] = ()  # that the whole command names, by their absolute paths

    def write(self, path: str) -> None:
        fields = [self.diff and self.diff.as_dict(), [file.as_dict() for file in self.files]]
        with contextlib.suppress(OSError):  # a full disk, which the logs report
            with open(f"{path}.{os.getpid()}", "w") as file:
                json.dump(fields, file)
            os.replace(file.name, path)

    def events(self) -> list[Event]:
        """What the supervisor can record for a job that ends before it has done so itself."""
        if may_decline([*self.files, *(self.diff.files if self.diff else ())]):
            return []
        script = next((file.path for file in self.files if file.path.endswith(".py")), None)
        project = Project(script, os.getcwd())
        for file in self.files:
            project.add_launched(SourceFile(**vars(file)))
        named = SourcesEvent(files=[*project.sources(), SourceFile(path=OTHERS, note=_ONLY_NAMED)])
        return [*([named] if self.files else ()), *([self.diff] if self.diff else ())]


def launch_path(first_run: str, launch: int) -> str:
    return os.path.join(marks_of(first_run), f"code-{launch}")


def taken_path(launch_file: str) -> str:
    return f"{launch_file}-taken"


def mark_taken() -> None:
    """The job has recorded its code or declined to, so the supervisor must not."""
    if variables.SWEEP in os.environ:
        settings = SweepSettings.from_environment()
        with contextlib.suppress(OSError):
            open(taken_path(launch_path(settings.first[0], settings.launch)), "a").close()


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
