"""One run from launch to summary."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracker import __version__
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.errors import TrackerError, UsageError
from tracker.launch.cluster.launchers import Start
from tracker.launch.console import Console
from tracker.launch.options import SYSTEM, Options
from tracker.launch.trials import Trials
from tracker.launch.upkeep import Upkeep
from tracker.launch.watch import Watch
from tracker.logs.compression import compress_logs
from tracker.logs.folder import DataFolder, RunFolder
from tracker.logs.mounts import spool_is_nearer
from tracker.logs.reader import refuse_newer
from tracker.runners.probe import variables
from tracker.runners.probe.checksums import library
from tracker.runners.process.injection import recording_environment
from tracker.runners.process.job import Job
from tracker.runners.process.provenance import default_name, provenance

if TYPE_CHECKING:
    from tracker.launch.cluster.seats import Seat
    from tracker.launch.cluster.spools import Spool

FAILED_ON_FINDING = 123
KILLED_FOR_HANG = 124
_RESERVE_BYTES = 256 << 10


class CannotStart(UsageError):
    exit_code = 126  # as in a shell


class NoSuchCommand(CannotStart):
    exit_code = 127


@dataclass(frozen=True)
class Outcome:
    folder: RunFolder
    exit_code: int  # that of `tracker run`
    assessment: (
        Assessment | None
    )  # of a sweep, the first trial's; None where detection itself failed
    killed_for: str | None = None  # the reason, where tracker ended the job


def supervise(
    command: Sequence[str], options: Options | None = None, data: DataFolder | None = None
) -> Outcome:
    """Run and record a command. It inherits this process's stdin, stdout and stderr."""
    if not command or not command[0]:
        raise UsageError("no command to run; try `tracker run -- torchrun train.py`.")
    options, data = options or Options(), data or DataFolder.from_environment()
    console, name = Console(options.quiet), options.name or default_name(command)
    start = Start.of(command, os.environ, is_task=options.within is not None)
    seat, spool = _take_place(start, name, options, data, console)
    folder = data.new_run(seat.run_id if seat else None)
    own = spool.folder if spool else folder
    reserve = _reserve_room(own)
    log = Trials(own, folder, seat)
    try:
        job = _launch(list(command), name, options, data, log, seat, start)
    except TrackerError:
        reserve.close()
        log.close()
        with contextlib.suppress(OSError):
            os.unlink(log.path)
        log.remove_marks()
        _discard(folder, spool)
        raise
    crew = None
    try:
        if seat and spool:
            from tracker.launch.crew import Crew

            crew = Crew(seat, spool, folder, log, job, console.warn, options.is_unasked)
        watch = Watch(job, log, options, console, seat, crew)
        upkeep = Upkeep(log, data, folder, console.warn, lambda: watch.leads, not options.within)
        if SYSTEM not in options.switched_off(os.environ):
            upkeep.sample(job, log.rank_pids)
        code = job.wait()
        upkeep.stop_recording()
        reserve.close()
        run = watch.conclude(code)
        if crew:
            crew.leave()
    finally:
        job.close()
        log.close()
    if not crew or (run and run.ended_at) or not log.has_recorded:  # no node needs them any more
        log.remove_marks()
    if options.is_unasked and not log.has_recorded:
        if spool is None:
            os.unlink(log.path)
        _discard(folder, None)
    # The record is complete, so Ctrl-C may cut the rest short.
    with contextlib.suppress(KeyboardInterrupt):
        upkeep.put_away(compress=crew is None or bool(run and run.ended_at))
        for trial in log.all[1:]:
            if crew is None or (trial.run and trial.run.ended_at):
                compress_logs(trial.folder)
        watch.finish_responses()
    killed_for = job.killed_for or (crew.kill if crew and code else None)
    news = watch.findings() if run else []
    return Outcome(folder, _exit_code(code, killed_for, news, options), run, killed_for)


def _take_place(
    start: Start, name: str, options: Options, data: DataFolder, console: Console
) -> tuple[Seat | None, Spool | None]:
    """A plain run has neither, and does not wait for their code to load."""
    is_far = spool_is_nearer(data.path)
    if not (options.run_id or options.storage or start.spans_nodes or start.slurm or is_far):
        return None, None
    from tracker.launch.cluster.seats import Wishes, take_seat
    from tracker.launch.cluster.spools import Spool

    if options.run_id:
        refuse_newer(data.run(options.run_id))
    wishes = Wishes(options.run_id, options.storage, options.within, spool=is_far)
    seat = take_seat(start, name, wishes, data, console.warn)
    return seat, Spool.create(seat.run_id, seat.storage, seat.pulse) if seat.storage else None


def _reserve_room(folder: RunFolder) -> contextlib.ExitStack:
    """Until it is closed: then even a full disk has room to say how the job ended."""
    reserve = contextlib.ExitStack()
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(dir=folder.path, buffering=0))
        if file.write(os.urandom(_RESERVE_BYTES)) == _RESERVE_BYTES:
            reserve = stack.pop_all()
    return reserve


def _discard(folder: RunFolder, spool: Spool | None) -> None:
    """What other nodes or earlier launches have put in the run's folder stays."""
    if spool is not None:
        spool.remove()
    with contextlib.suppress(OSError):
        folder.path.rmdir()


def _launch(
    command: list[str],
    name: str,
    options: Options,
    data: DataFolder,
    log: Trials,
    seat: Seat | None,
    start: Start,
) -> Job:
    environment = options.job_environment(os.environ)
    try:
        environment = recording_environment(data.path, log.first.own.path, environment)
        if log.first.log.obstacle is not None:
            raise log.first.log.obstacle
        environment |= log.job_variables(name, start)
    except OSError as error:
        raise TrackerError(
            f"cannot write in the data folder {data.path}: {error.strerror}."
        ) from error
    if seat is not None:
        environment |= seat.variables
        if seat.is_solitary:  # its command may yet start ranks on other hosts, as mpirun does
            environment[variables.SHARED_FOLDER] = str(data.run(seat.run_id).path)
        if seat.relays:
            from tracker.launch.unasked import relay_variables

            environment |= relay_variables(seat, data.run(seat.run_id))
    description = {
        "name": name,
        "project": options.project,
        "tags": options.tags,
        "command": command,
        "provenance": provenance(command, environment) | {"tracker": __version__},
        "settings": options.settings(),
    }
    if options.within is None:
        log.write("run", {key: value for key, value in description.items() if value is not None})
    library.prepare()  # before orphans are adopted, as its compiler is no part of the job
    try:
        return Job(command, environment, log)
    except OSError as error:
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


def _exit_code(code: int, killed_for: str | None, findings: list[Finding], options: Options) -> int:
    if killed_for is not None:
        return KILLED_FOR_HANG if killed_for == "hang" else FAILED_ON_FINDING
    if code:
        return code if code > 0 else 128 - code
    level = options.fail_on
    reached = level is not None and any(finding.severity.reaches(level) for finding in findings)
    return FAILED_ON_FINDING if reached else 0
