"""`restore`: a file that a run has saved."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any, TextIO

from tracker.logs.folder import DataFolder, RunFolder, is_run_id
from tracker.runners.probe.events import FileEvent
from tracker.runners.probe.instruments.script.media_files import NAME


def restore(name: str, run_path: str, replace: bool, root: Any) -> TextIO:
    """`run_path` ends in a run's id. Returns the file, opened for reading."""
    target = Path(os.path.abspath(root), name)
    if replace or not target.exists():
        run_id = run_path.rpartition("/")[2]
        source = is_run_id(run_id) and _find(DataFolder.from_environment().run(run_id), name)
        if not source:
            raise ValueError(f"run {run_path} has saved no file {name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        if not (target.exists() and target.samefile(source)):
            shutil.copyfile(source, target)
    return target.open()


def _find(run: RunFolder, name: str) -> Path | None:
    """The script's own file comes first: it is the newest, and has its secrets."""
    if (run.files / name).is_file():
        return run.files / name
    mark, copies = f'"type":"{FileEvent.TYPE}"'.encode(), []
    for log in run.logs():
        with log.open() as lines:
            for line in (line for line in lines if mark in line[:40]):
                with contextlib.suppress(ValueError, KeyError):  # a damaged line
                    if (event := json.loads(line))["name"] == name:
                        copies.append((event["time"], event["file"]))
    file = max(copies)[1] if copies else ""
    return run.path / file if NAME.fullmatch(file) and (run.path / file).is_file() else None
