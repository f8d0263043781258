"""The process's open runs, and the functions that `import tracker as wandb` expects."""

from __future__ import annotations

import copyreg
import functools
import os
import socket
import sys
from pathlib import Path
from typing import Any, TextIO

from tracker.analysis.description import Description
from tracker.api.code import record_code
from tracker.api.config import Config, settings_in
from tracker.api.opening import (
    Opened,
    enclosing_run_is_taken,
    join,
    open_run,
    stored_id,
    unrecorded,
)
from tracker.api.recording import Keys, Recording, SideRecording, enclosing_run, lock, main_probe
from tracker.api.restore import restore as restore_file
from tracker.api.run import Run
from tracker.api.settings import described, reinit_mode, setting
from tracker.api.unsupported import warn_unsupported
from tracker.api.warning import warn_once
from tracker.errors import UsageError
from tracker.runners.probe.attempts import is_alive

_RESUME_MODES = ("allow", "must", "never", "auto")
# Options of W&B's `init` that concern its server and its own files.
_IGNORED_OPTIONS = {"settings", "anonymous", "save_code", "sync_tensorboard", "tensorboard"}

run: Run | None = None  # where the module's own calls go
_open: dict[Run, int | None] = {}  # oldest first, each with the process that called its `init`
_early_config = Config()
_has_finished = False


def __getattr__(name: str) -> Config:
    if name == "config":
        return _early_config if run is None else run.config
    if name == "summary":
        return Config() if run is None else run.summary
    raise AttributeError(name)


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: Any = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Any = None,
    config: Any = None,
    config_exclude_keys: Keys = None,
    config_include_keys: Keys = None,
    allow_val_change: bool | None = None,
    group: str | None = None,
    job_type: str | None = None,
    mode: str | None = None,
    force: bool | None = None,
    reinit: bool | str | None = None,
    resume: bool | str | None = None,
    **options: Any,
) -> Run:
    """Start a run, or join the one that `tracker run` or a parent process has started."""
    global run
    for option in sorted(options.keys() - _IGNORED_OPTIONS):
        if options[option]:
            warn_unsupported(f"init({option}=...)")
    reinit = reinit_mode(setting("reinit", reinit, options.get("settings")))
    is_disabled = setting("mode", mode, options.get("settings")) == "disabled"
    is_apart = reinit == "create_new"
    if isinstance(resume, str) and resume not in _RESUME_MODES:
        id = id or resume
    run_id = None if id is None else stored_id(str(id))
    with lock:
        if not is_apart and (previous := _declared_here()):
            if reinit != "finish_previous":
                if reinit == "default":
                    advice = "call finish before the next init, or pass reinit='create_new'"
                    warn_once("init", f"run {previous[-1].id} goes on; {advice}.")
                return previous[-1]
            for one in previous:
                one.finish()
        if run_id is not None and any(stored_id(one.id) == run_id for one in _declared_here()):
            raise UsageError(f"the run with the id {id!r} is open already.")
        _take_assigned_config()
        given = described(name, project, group, notes, tags)
        given.config = {
            key: value
            for key, value in (_early_config | settings_in(config)).items()
            if key in (config_include_keys or [key]) and key not in (config_exclude_keys or ())
        }
        _early_config.clear()
        if run is None or is_apart or is_disabled:
            if is_disabled:
                new = _add(unrecorded(run_id, given.name))
            else:
                beside = _steps_are_taken() or (is_apart and enclosing_run_is_taken())
                new = _add(open_run(run_id, resume, given.name, declares=True, beside=beside))
            new.id = str(id) if new.id == run_id else new.id
        else:  # it was begun by `log`, or by the parent
            new = run
            if not isinstance(new.recording, SideRecording) and (enclosing := enclosing_run()):
                join(enclosing, None, declares=True)
        new.declare(given, job_type, config_include_keys, config_exclude_keys)
        record_code(new.recording, options.get("save_code"), options.get("settings"))
        new.entity, _open[new] = entity, os.getpid()
        run = run if is_apart else new
        return new


def _take_assigned_config() -> None:
    """`wandb.config = {...}` is common, and leaves a plain dict in place of the run's config."""
    if (assigned := vars(sys.modules["tracker"]).pop("config", None)) is not None:
        __getattr__("config").update(assigned)


def _declared_here() -> list[Run]:
    return [one for one, pid in _open.items() if pid == os.getpid()]


def _steps_are_taken() -> bool:
    """Whether an open run gets this process's steps."""
    own = (one.recording for one, pid in _open.items() if one is run or pid == os.getpid())
    return any(one is not None and not isinstance(one, SideRecording) for one in own)


def _add(opened: Opened) -> Run:
    run_id, description, recording, step, resumed = opened
    new = Run(run_id, description, recording, _forget, step, resumed)
    _open[new] = None
    if recording is not None:
        recording.probe.when_imported(recording.metrics, "torch._dynamo", _hide_from_dynamo)
    return new


@functools.cache
def _hide_from_dynamo(dynamo: Any) -> None:
    """In compiled code `log` is one graph break, where dynamo would compile our code as well."""
    Run.log = dynamo.disable(Run.log)  # type: ignore[method-assign]
    dynamo.eval_frame.skip_code(log.__code__)


def _forget(finished: Run) -> None:
    global run, _has_finished
    _open.pop(finished, None)
    _has_finished = True
    run = None if run is finished else run


def rejoin(run_id: str, name: str, config: Config, side: tuple[Any, ...] = ()) -> Run:
    """A run that was pickled, to be handed to a child process or kept in a checkpoint."""
    global run
    with lock:
        if same := next((one for one in _open if one.id == run_id), None):
            return same
        known, enclosing = Description(name=name, config=config), enclosing_run()
        if side:
            folder, enclosed_by, host, pid = side
            is_same_job = (enclosing and enclosing.name == enclosed_by) or is_alive(host, pid)
            if is_same_job and os.path.isdir(folder):
                recording = SideRecording(main_probe(), Path(folder), is_own=False)
                return _add(Opened(run_id, known, recording))
        if enclosing is None or enclosing.name != stored_id(run_id):
            return Run(run_id, known, None, lambda _: None)
        joined = _add(Opened(run_id, known, Recording(enclosing)))
        run = run or joined
        return joined


def _pickled(one: Run) -> tuple[Any, ...]:
    if not isinstance(one.recording, SideRecording):
        return rejoin, (one.id, one.name, one.config)
    enclosed_by = (enclosing_run() or Path()).name
    side = str(one.recording.folder), enclosed_by, socket.gethostname(), os.getpid()
    return rejoin, (one.id, one.name, one.config, side)


# Checkpoints that hold a run refer to `rejoin`, so its name and module must stay.
copyreg.pickle(Run, _pickled)


def current() -> Run | None:
    """The module's run. Logging with no `init` starts one, so that nothing is lost."""
    global run
    with lock:
        if run is not None:
            return run
        if _declared_here():
            reason = "runs made with reinit='create_new' take only their own calls, as `run.log`"
            warn_once("apart", f"this goes to a run of its own: {reason}.")
        elif _has_finished and enclosing_run() is None:
            warn_once("finished", "the run has finished; nothing is logged until the next init.")
            return None
        run = _add(open_run(None, None, None, declares=False, beside=_steps_are_taken()))
        record_code(run.recording)
        return run


def log(data: Any, step: Any = None, commit: bool | None = None, sync: Any = None) -> None:
    """Record a dict of numbers, tensors, text, histograms and images."""
    own = run or current()
    if own is not None:
        own.log(data, step, commit)


def define_metric(name: str, *args: Any, **options: Any) -> Any:
    """Choose a key's x axis, as `step_metric="tokens"`, or its summary, as `summary="min"`."""
    own = current()
    return None if own is None else own.define_metric(name, *args, **options)


def alert(title: Any, text: Any, level: Any = None, wait_duration: Any = None) -> None:
    """Tell the run's owner now. The same title then waits `wait_duration`, or a minute."""
    if (own := current()) is not None:
        own.alert(title, text, level, wait_duration)


def save(*args: Any, **options: Any) -> list[str]:
    """Keep a copy of the files that match a pattern."""
    return [] if (own := current()) is None else own.save(*args, **options)


def restore(
    name: str, run_path: str | None = None, replace: bool = False, root: Any = None
) -> TextIO | None:
    """A file that the current run, or the one at `run_path`, has saved."""
    if run is not None:
        return run.restore(name, run_path, replace, root)
    if run_path is None:
        raise ValueError("with no open run, restore needs a run_path")
    return restore_file(name, run_path, replace, root or os.getcwd())


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run. The end of the process does so too."""
    if run is not None:
        _take_assigned_config()
        run.finish(exit_code)


def init_for_logger(options: dict[str, Any]) -> Run:
    """For a framework's logger. With no options, it takes the run that there is."""
    global run
    if options:
        return init(**options)
    with lock:
        if enclosing_run() is None or _declared_here():
            return run or init(reinit="return_previous")
        # No `init`, which would keep the trials of a sweep in one run.
        run = run or _add(open_run(None, None, None, declares=False, beside=False))
        run.declare(described(None, None, None, None, None), run.job_type, None, None)
        return run
