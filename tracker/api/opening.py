"""Decides where a new `Run` writes: in the enclosing run, beside it, or in a run of its own."""

from __future__ import annotations

import collections
import hashlib
import os
import re
import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tracker.analysis.description import Description
from tracker.api.recording import (
    Recording,
    SideRecording,
    enclosing_run,
    main_probe,
    own_rank,
    trials_of,
)
from tracker.api.resume import Unreadable, find_resumed
from tracker.api.warning import warn, warn_once
from tracker.errors import TrackerError
from tracker.logs.folder import DataFolder, check_run_id, is_run_id
from tracker.runners.probe import variables
from tracker.runners.probe.trials.assignment import has_declared_parent
from tracker.runners.process.provenance import default_name

# By name, or under None for those that get the steps. Ranks that count alike share a run.
_opened: collections.Counter[str | None] = collections.Counter()


class Opened(NamedTuple):
    id: str
    description: Description
    recording: Recording | None = None
    step: int = 0
    resumed: bool = False


def generate_id(length: int = 10) -> str:
    return secrets.token_hex(length)[:length]


def stored_id(given: str) -> str:
    """The id in the data folder. W&B takes ids such as `exp 1`, which are made fit for a path."""
    if is_run_id(given) or not re.fullmatch(r"[^:;,#?/']+", given):
        return given
    readable = "-".join(re.findall(r"[A-Za-z0-9_]+", given))[:100]
    digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:8]
    return f"{readable}-{digest}".lstrip("-")


def unrecorded(run_id: str | None, name: str | None) -> Opened:
    command = getattr(sys, "orig_argv", sys.argv)
    name = name or default_name(command or ["python"])
    return Opened(run_id or generate_id(), Description(name=name))


def enclosing_run_is_taken() -> bool:
    """Whether a parent has opened it, or it has steps of this process and no `finish`."""
    if enclosing_run() is None:
        return False
    if own_rank() is None and (has_declared_parent() or variables.UNSUPERVISED in os.environ):
        return True
    probe = main_probe()
    return probe.completed > 0 and trials_of(probe).finished is None


def open_run(
    run_id: str | None, resume: object, name: str | None, declares: bool, beside: bool
) -> Opened:
    """`beside`: another run gets this process's steps, and stays open."""
    data, rank, enclosing = DataFolder.from_environment(), own_rank(), enclosing_run()
    opened, series = unrecorded(run_id, name), (name or "") if beside else None
    known, earlier, step, nth = opened.description, None, 0, f"{series} {_opened[series]}"
    if run_id is not None:
        check_run_id(run_id)
    trials = trials_of(main_probe()) if beside else None
    label = trials.side_label(run_id, name) if trials else None
    if run_id is not None:
        read = run_id
        if trials and label and data.run(own := trials.id_of(label)).logs():
            read = own
        try:
            earlier, step = find_resumed(data, read, resume, rank)
        except Unreadable as error:
            warn(f"{error} The job goes on unrecorded.")
            return opened
    if earlier is not None:
        known = replace(earlier, name=earlier.name or known.name)
    if enclosing is not None and not beside:
        recording = join(enclosing, run_id, declares)
    else:
        _opened[series] += run_id is None
        try:
            if trials and label:
                recording = SideRecording(trials.probe, Path(trials.open_label(label)))
            else:
                recording = _start(data, run_id, rank, nth, beside)
        except (TrackerError, OSError, ImportError) as error:
            warn(f"{str(error).rstrip('.')}. The job goes on unrecorded.")
            return opened
        recording.probe.guard.run(recording.writer.name, recording.begin, name or known.name)
        if not rank:
            warn(f"recording run {name or known.name} ({recording.folder.name}) in {data.path}")
    return Opened(recording.folder.name, known, recording, step, resumed=earlier is not None)


def join(folder: Path, asked_id: str | None, declares: bool) -> Recording:
    recording = Recording(folder)
    if declares:
        recording.declare(asked_id)
    if asked_id not in (None, (own := recording.folder.name)) and not own_rank():
        warn_once("join", f"this process is part of run {own}, and not of {asked_id}.")
    return recording


def _start(
    data: DataFolder, run_id: str | None, rank: int | None, nth: str, beside: bool
) -> Recording:
    from tracker.api.launch import shared_run_id
    from tracker.api.standalone import StandaloneRecording, StandaloneSideRecording

    run_id = run_id or shared_run_id(data.path, nth)
    if beside:
        return StandaloneSideRecording(main_probe(), data, run_id, rank)
    return StandaloneRecording(data, run_id, rank)
