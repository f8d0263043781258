"""One run from launch to summary."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from tracker import __version__
from tracker.assessment import Assessment
from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import DataFolder, RunFolder
from tracker.runners.probe.checksums import library
from tracker.runners.probe.log import Log
from tracker.runners.probe.masking import mask
from tracker.runners.supervisor.injection import recording_environment
from tracker.runners.supervisor.job import Job
from tracker.runners.supervisor.provenance import default_name, provenance
from tracker.supervision.console import Console
from tracker.supervision.options import SYSTEM, Options
from tracker.supervision.upkeep import Upkeep
from tracker.supervision.watch import Watch

FAILED_ON_FINDING = 123
KILLED_FOR_HANG = 124


class CannotStart(UsageError):
    exit_code = 126  # as in a shell


class NoSuchCommand(CannotStart):
    exit_code = 127


@dataclass(frozen=True)
class Outcome:
    folder: RunFolder
    exit_code: int  # that of `tracker run`
    assessment: Assessment | None  # None where detection itself failed
    killed_for: str | None = None  # the reason, where tracker ended the job


def supervise(
    command: Sequence[str], options: Options | None = None, data: DataFolder | None = None
) -> Outcome:
    """Run and record a command. It inherits this process's stdin, stdout and stderr."""
    if not command or not command[0]:
        raise UsageError("no command to run; try `tracker run -- torchrun train.py`.")
    options, data = options or Options(), data or DataFolder.from_environment()
    folder = data.new_run()
    try:
        log, job = _launch(list(command), options, data, folder)
    except TrackerError:
        shutil.rmtree(folder.path, ignore_errors=True)
        raise
    try:
        console = Console(options.quiet)
        watch = Watch(job, log, folder, options, console)
        upkeep = Upkeep(log, data, folder, console.warn)
        if SYSTEM not in options.switched_off(os.environ):
            upkeep.sample(job, watch.rank_pids)
        code = job.wait()
        upkeep.stop_recording()
        run = watch.conclude(code)
    finally:
        job.close()
        log.close()
    # The record is complete, so Ctrl-C may cut the rest short.
    with contextlib.suppress(KeyboardInterrupt):
        upkeep.put_away()
        watch.finish_responses()
    return Outcome(folder, _exit_code(code, job.killed_for, run, options), run, job.killed_for)


def _launch(
    command: list[str], options: Options, data: DataFolder, folder: RunFolder
) -> tuple[Log, Job]:
    environment = options.job_environment(os.environ)
    try:
        environment = recording_environment(data.path, folder.path, environment)
        log = Log(folder.path, "supervisor")
    except OSError as error:
        raise TrackerError(
            f"cannot write in the data folder {data.path}: {error.strerror}."
        ) from error
    description = {
        "name": options.name or default_name(command),
        "project": options.project,
        "tags": options.tags,
        "command": mask(command),
        "provenance": provenance(command, environment) | {"tracker": __version__},
        "settings": options.settings(),
    }
    log.write("run", {key: value for key, value in description.items() if value is not None})
    library.prepare()  # before orphans are adopted, as its compiler is no part of the job
    try:
        return log, Job(command, environment, log)
    except OSError as error:
        log.close()
        raise _refusal(command[0], error) from error


def _refusal(program: str, error: OSError) -> CannotStart:
    reason = error.strerror
    if program.endswith(".py") and os.path.isfile(program):
        reason = "put `python` or `torchrun` in front of it"
    elif isinstance(error, FileNotFoundError) and shutil.which(program):
        reason = "the interpreter that its first line names does not exist"
    elif isinstance(error, FileNotFoundError):
        return NoSuchCommand(f"cannot run {program}: command not found.")
    return CannotStart(f"cannot run {program}: {reason}.")


def _exit_code(code: int, killed_for: str | None, run: Assessment | None, options: Options) -> int:
    if killed_for is not None:
        return KILLED_FOR_HANG if killed_for == "hang" else FAILED_ON_FINDING
    if code:
        return code if code > 0 else 128 - code
    level, findings = options.fail_on, run.findings if run else ()
    reached = level is not None and any(finding.severity.reaches(level) for finding in findings)
    return FAILED_ON_FINDING if reached else 0
