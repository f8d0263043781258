"""What `init` and `log_code` record of the job's code."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from typing import Any, Callable

from tracker.api.recording import Recording, instrument_of
from tracker.api.settings import setting
from tracker.api.warning import warn
from tracker.runners.probe.instruments.code.environment import Environment
from tracker.runners.probe.instruments.code.files import is_declined
from tracker.runners.probe.instruments.code.sources import Sources

Choice = Callable[..., bool]  # of a path, and perhaps of the root too

_NOT_CODE = {".git", "wandb", ".wandb", "node_modules", "__pycache__", ".ipynb_checkpoints"}
# By these an environment is known, and tracker's copy of its probe.
_OF_PACKAGES = ("pyvenv.cfg", "conda-meta", "_tracker_probe")


def record_code(recording: Recording | None, save_code: Any = None, settings: Any = None) -> None:
    """At `init`."""
    if recording is None:
        return
    is_wanted = setting("save_code", save_code, settings) not in (False, 0)
    is_wanted = is_wanted and not setting("disable_code", None, settings) and not is_declined()
    sources, run = instrument_of(recording.probe, Sources), recording.probe.guard.run
    diff = run(sources.name, recording.diff) if is_wanted else None
    run(sources.name, sources.on_init, is_wanted, diff)
    if is_wanted:
        log_code(recording, setting("code_dir", None, settings))
    run(Environment.name, instrument_of(recording.probe, Environment).record)


def finish_code(recording: Recording) -> None:
    """At `finish`, for the cells that a notebook has run since."""
    run = recording.probe.guard.run
    run(Sources.name, instrument_of(recording.probe, Sources).record, True)
    run(Environment.name, instrument_of(recording.probe, Environment).record)


def log_code(
    recording: Recording,
    root: Any = ".",
    include_fn: Choice | None = None,
    exclude_fn: Choice | None = None,
) -> None:
    sources = instrument_of(recording.probe, Sources)
    if root is None or not recording.writer.is_leader or sources.name in recording.probe.guard.off:
        return
    root = os.path.abspath(root)
    is_included, is_excluded = _asking(include_fn or _is_code, root), _asking(exclude_fn, root)
    paths = [path for path in _files_under(root) if is_included(path) and not is_excluded(path)]
    if not paths:
        warn(f"log_code found no file to record in {root}.")
    recording.probe.guard.run(sources.name, sources.add, paths)


def _is_code(path: str) -> bool:
    name = os.path.basename(path)
    return name.endswith(".py") or name.startswith("Dockerfile") or name == "requirements.txt"


def _asking(choice: Choice | None, root: str) -> Callable[[str], bool]:
    if choice is None:
        return lambda path: False
    more = [root] if len(inspect.signature(choice).parameters) == 2 else []
    return lambda path: choice(path, *more)


def _files_under(root: str) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        is_installed = any(name in names or name in folders for name in _OF_PACKAGES)
        folders[:] = [] if is_installed else sorted(set(folders) - _NOT_CODE)
        if not is_installed:
            yield from (os.path.join(folder, name) for name in sorted(names))
