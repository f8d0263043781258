"""`restore`: a file that a run has saved."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tracker.api.file_copies import name_of_copy
from tracker.api.warning import warn_once
from tracker.logs.folder import DataFolder, RunFolder, is_run_id
from tracker.runners.probe.events import FileEvent
from tracker.runners.probe.instruments.script.media_files import NAME


def restore(name: str, run_path: str, replace: bool, root: Any) -> TextIO:
    """`run_path` ends in a run's id. Returns the file, opened for reading."""
    target, run_id = Path(os.path.abspath(root), name), run_path.rpartition("/")[2]
    run = DataFolder.from_environment().run(run_id)
    # A resumed run keeps its `run.dir`, where an earlier attempt may have restored an older file.
    if replace or not target.exists() or target == run.files / name:
        if source := is_run_id(run_id) and _newest(run, name):
            target.parent.mkdir(parents=True, exist_ok=True)
            if not (target.exists() and target.samefile(source)):
                shutil.copyfile(source, target)
        else:
            raise ValueError(f"run {run_path} has saved no file {name}")
    return target.open()


def _newest(run: RunFolder, name: str) -> Path | None:
    """A file in `run.dir` comes before its own copy, which lacks its secrets."""
    own = run.files / name
    time, copy, is_masked = max(_copies(run, name), default=(0, "", False))
    if own.is_file():
        with own.open("rb") as file:
            if own.stat().st_mtime > time or name_of_copy(file, name) == copy:
                return own
    if not (NAME.fullmatch(copy) and (run.path / copy).is_file()):
        return own if own.is_file() else None
    if is_masked:
        warn_once(f"restored {name}", f"the restored {name} has *** in place of a secret.")
    return run.path / copy


def _copies(run: RunFolder, name: str) -> Iterator[tuple[float, str, bool]]:
    mark = f'"type":"{FileEvent.TYPE}"'.encode()
    for log in run.logs():
        with log.open() as lines:
            for line in (line for line in lines if mark in line[:40]):
                with contextlib.suppress(ValueError, KeyError):  # a damaged line
                    if (event := json.loads(line))["name"] == name:
                        yield event["time"], event["file"], event.get("masked", False)
