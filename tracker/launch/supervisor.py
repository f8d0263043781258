"""One `tracker run`, from the job's start to its exit code."""

from __future__ import annotations

import contextlib
import gc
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
from tracker.launch.cluster.launchers import Launcher
from tracker.launch.console import Console
from tracker.launch.options import SYSTEM, Options
from tracker.launch.supervisor_log import SupervisorLog
from tracker.logs.folder import DataFolder, RunFolder
from tracker.logs.mounts import spool_is_nearer
from tracker.runners.probe import variables
from tracker.runners.probe.checksums import library
from tracker.runners.probe.events import RunEvent
from tracker.runners.process.injection import recording_environment
from tracker.runners.process.job import Job
from tracker.runners.process.provenance import default_name, provenance

if TYPE_CHECKING:  # a job on one machine does not wait for the cluster's code to load
    from tracker.launch.cluster.assignment import Node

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
    assessment: Assessment | None  # of a sweep, the first trial's; None if detection failed
    killed_for: str | None = None  # the reason, where tracker ended the job


def supervise(command: Sequence[str], options: Options, data: DataFolder | None = None) -> Outcome:
    """Run and record a command, from the main thread. It inherits stdin, stdout and stderr."""
    if not command or not command[0]:
        raise UsageError("no command to run; try `tracker run -- torchrun train.py`.")
    data, console = data or DataFolder.from_environment(), Console(options.quiet)
    name = options.name or default_name(command)

    # Find the run, which other nodes or an earlier launch may have begun.
    launcher = Launcher.of(command, os.environ, is_task=options.within is not None)
    node = _assign_node(launcher, name, options, data, console)
    folder = data.new_run(node.run_id if node else None)
    log = SupervisorLog(folder, node)
    reserve = _reserve_room(log.first.local)

    # Start the job with the probe inside.
    try:
        environment = _job_environment(launcher, name, options, data, log)
        if options.within is None:
            log.write(_run_event(command, name, options, environment))
        job = _start_job(command, environment, log)
    except TrackerError:
        reserve.close()
        log.discard()
        if node and node.spool:
            node.spool.remove()
        raise

    # Each of these works in threads of its own until the job ends.
    try:
        # Here, so that the job does not wait for them to load.
        from tracker.launch.background import StoreUpdater, record_repository, sample_resources
        from tracker.launch.detection import Detection

        cluster = None
        if node and node.spool:
            from tracker.launch.cluster.coordinator import Coordinator

            cluster = Coordinator(job, log, options, console.warn)
        detection = Detection(job, log, options, console, cluster)
        git = record_repository(log, command, options, console.warn)
        store = StoreUpdater(
            data, folder, log.cache, console.warn, log.assessment_of, detection.leads
        )
        is_sampled = SYSTEM not in options.switched_off()
        sampler = sample_resources(job, log, console.warn) if is_sampled else None

        code = job.wait()

        store.stop()
        if sampler:
            sampler.stop()
        git.join()
        reserve.close()
        run = detection.conclude(code)
        if cluster:
            cluster.leave()
    finally:
        job.close()
        log.close()

    if not cluster or (run and run.ended_at) or not log.has_recorded:  # no node needs them now
        log.remove_marks()
    if options.is_automatic and not log.has_recorded:
        log.discard()
    # The record is complete, so Ctrl-C may cut the rest short.
    with contextlib.suppress(KeyboardInterrupt):
        # Other nodes may still write in a run that has not ended.
        complete = (one for one in log.trials if not cluster or (one.run and one.run.ended_at))
        store.finish(trial.folder for trial in complete)
        detection.actions.finish()
    killed_for = job.killed_for or (cluster.membership.kill if cluster and code else None)
    findings = detection.findings() if run else []
    gc.freeze()  # or Python would go through every object several times as it exits
    return Outcome(folder, _exit_code(code, killed_for, findings, options), run, killed_for)


def _assign_node(
    launcher: Launcher, name: str, options: Options, data: DataFolder, console: Console
) -> Node | None:
    """None for a new run on one machine, whose ranks write straight into the data folder."""
    is_remote = spool_is_nearer(data.path)
    if options.run_id or options.storage or launcher.spans_nodes or launcher.slurm or is_remote:
        from tracker.launch.cluster.assignment import assign_node

        return assign_node(launcher, name, options, data, console.warn, is_remote)
    return None


def _reserve_room(folder: RunFolder) -> contextlib.ExitStack:
    """Until it is closed: then even a full disk has room to say how the job ended."""
    reserve = contextlib.ExitStack()
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(dir=folder.path, buffering=0))
        if file.write(os.urandom(_RESERVE_BYTES)) == _RESERVE_BYTES:
            reserve = stack.pop_all()
    return reserve


def _job_environment(
    launcher: Launcher, name: str, options: Options, data: DataFolder, log: SupervisorLog
) -> dict[str, str]:
    try:
        environment = recording_environment(data.path, log.first.local.path, options.variables())
        if log.first.log.obstacle is not None:
            raise log.first.log.obstacle
        environment[variables.SWEEP] = log.open_sweep(name, launcher).encoded()
    except OSError as error:
        reason = f"cannot write in the data folder {data.path}: {error.strerror}."
        raise TrackerError(reason) from error
    return environment | (log.node.variables(log.first.folder) if log.node else {})


def _run_event(
    command: Sequence[str], name: str, options: Options, environment: dict[str, str]
) -> RunEvent:
    event = RunEvent(name=name, tags=list(options.tags), command=list(command))
    if options.project is not None:  # None would take away that of an earlier launch
        event.project = options.project
    event.provenance = provenance(command, environment) | {"tracker": __version__}
    event.settings = options.settings()
    return event


def _start_job(command: Sequence[str], environment: dict[str, str], log: SupervisorLog) -> Job:
    library.prepare()  # before orphans are adopted, as its compiler is no part of the job
    try:
        job = Job(command, environment, log.write)
    except OSError as error:
        program, reason = command[0], error.strerror
        if program.endswith(".py") and os.path.isfile(program):
            reason = "put `python` or `torchrun` in front of it"
        elif isinstance(error, FileNotFoundError) and shutil.which(program):
            reason = "the interpreter that its first line names does not exist"
        elif isinstance(error, FileNotFoundError):
            raise NoSuchCommand(f"cannot run {program}: command not found.") from error
        raise CannotStart(f"cannot run {program}: {reason}.") from error
    log.follow = job.follow
    return job


def _exit_code(code: int, killed_for: str | None, findings: list[Finding], options: Options) -> int:
    if killed_for is not None:
        return KILLED_FOR_HANG if killed_for == "hang" else FAILED_ON_FINDING
    if code:
        return code if code > 0 else 128 - code
    fails = options.fail_on and any(one.severity.reaches(options.fail_on) for one in findings)
    return FAILED_ON_FINDING if fails else 0
