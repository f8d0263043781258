"""Puts the files of a W&B run together, and describes the run."""

import functools
import glob
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tracker.errors import UsageError
from tracker.importers.repeated_steps import Guess
from tracker.importers.source_run import ImportContext, Record, SourceRun
from tracker.importers.wandb import run_file
from tracker.importers.wandb.framing import SIGNATURE
from tracker.importers.wandb.records import RunRecords, Steps
from tracker.importers.wandb.run_file import RunFile
from tracker.runners.probe.events import UpdateEvent

_RUN_FOLDER = re.compile(r"(offline-|dry)?run-\d{8}_\d{6}-.+")


def is_run_file(path: Path, start: bytes = b"") -> bool:
    return path.suffix == ".wandb" or start.startswith(SIGNATURE)


def is_run_folder(folder: Path) -> bool:
    return _RUN_FOLDER.fullmatch(folder.name) is not None


def with_siblings(path: Path) -> list[Path]:
    """A resumed run has a folder for each start. Taken alone, each would become another run."""
    folder = path.resolve().parent
    if not is_run_folder(folder):
        return [path]
    pattern = f"*run-*-{glob.escape(path.stem.removeprefix('run-'))}*/{glob.escape(path.name)}"
    return [path, *filter(Path.is_file, sorted(folder.parent.glob(pattern)))]


def runs(paths: Sequence[Path], context: ImportContext) -> Iterator[SourceRun]:
    found = [run_file.read(path) for path in paths]
    by_run: dict[tuple[str, str], dict[float, RunFile]] = defaultdict(dict)
    # Of two copies of one file, the longer is kept.
    for file in sorted(found, key=lambda file: (file.started, file.records)):
        if file.run is not None:
            by_run[file.run.project, file.run.id][file.started] = file
    for file in found:
        if file.run is None:
            problem = f"{file.path} is empty, or ends before it names its run."
            if not by_run:
                raise UsageError(problem)
            context.note(problem)
    for (project, run_id), own in by_run.items():
        files = list(own.values())
        yield SourceRun(
            tool="wandb",
            identity=f"{project}/{run_id}",
            name=_latest(files, "name") or run_id,
            records=functools.partial(_records, files, context),
            modified=files[0].path.stat().st_mtime,
            started_at=files[0].started,
            ended_at=max(files[-1].ended, files[-1].last_logged),
            exit_code=files[-1].exit_code,
            description=_description(files),
        )


def _latest(files: Sequence[RunFile], name: str) -> Any:
    """A script that resumes a run need not describe it again."""
    return next(filter(None, (getattr(file.run, name) for file in reversed(files))), None)


def _description(files: Sequence[RunFile]) -> UpdateEvent:
    latest, environment = functools.partial(_latest, files), files[-1].environment
    config = {"job_type": job_type} if (job_type := latest("job_type")) else {}
    for file in files:
        config |= file.config
    git = environment.git if environment.git.commit else files[-1].run.git
    provenance = {
        "wandb": {name: value for name in ("id", "entity", "sweep") if (value := latest(name))},
        "host": latest("host"),
        "python": environment.python,
        "platform": environment.os,
        "git_commit": git.commit,
        "git_remote": git.remote,
    }
    return UpdateEvent(
        project=latest("project"),
        group=latest("group"),
        notes=latest("notes"),
        tags=list(latest("tags") or ()),
        config=config,
        command=[environment.program, *environment.arguments] if environment.program else None,
        provenance={name: value for name, value in provenance.items() if value},
    )


def _records(files: Sequence[RunFile], context: ImportContext) -> Iterator[Record]:
    records = RunRecords(context)
    for file, steps in zip(files, _steps(files, context), strict=True):
        yield from records.of(file, steps)
        if file.is_torn or file.exit_code is None:
            where = "in the middle of a record" if file.is_torn else "before its run does"
            context.note(
                f"{file.path} ends {where}: the job was killed, or is still running. "
                "All that it holds before that is imported."
            )
    yield records.summary()


def _steps(files: Sequence[RunFile], context: ImportContext) -> list[Steps]:
    """An offline client does not know how far the run had come, and counts from 0 again."""
    placed = [Steps() for _ in files]
    origin = reached = None
    logged_until = -math.inf
    for index, file in enumerate(files):
        first, last, steps = file.first_step, file.last_step, placed[index]
        if first is None or last is None:
            continue
        if origin is not None and reached is not None and first <= reached:
            guess = Guess.RESTART if first <= origin else Guess.RESUME
            if file.started < logged_until:  # another rank, with the same id
                guess = Guess.REPEAT
            elif guess is Guess.RESTART:
                steps.offset = reached + max(first, 1) - first
            else:
                for earlier in placed[:index]:
                    earlier.end = min(earlier.end, first)
            context.note(f"{file.path}: {guess.value.format(step=first, before=reached)}")
        origin = first if origin is None else origin
        reached, logged_until = last + steps.offset, max(logged_until, file.last_logged)
    return placed
