"""The process's current run, and the functions that `import tracker as wandb` expects."""

import copyreg
import functools
import hashlib
import itertools
import os
import re
import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracker.analysis.description import Description
from tracker.api.config import Config, settings_in
from tracker.api.launch import own_rank, shared_run_id
from tracker.api.recording import Keys, Recording, StandaloneRecording, enclosing_run
from tracker.api.run import Run, tag_tuple
from tracker.api.unsupported import warn_unsupported
from tracker.api.warning import warn, warn_once
from tracker.errors import TrackerError
from tracker.logs.folder import DataFolder, is_run_id
from tracker.runners.probe.events import UpdateEvent
from tracker.runners.process.provenance import default_name

_RESUME_MODES = ("allow", "must", "never", "auto")
# Options of W&B's `init` that concern its server and its own files.
_IGNORED_OPTIONS = {"settings", "anonymous", "save_code", "sync_tensorboard", "tensorboard"}

run: Run | None = None
_declared_by: int | None = None  # the process that called `init` for `run`
_early_config = Config()
_has_finished = False
_started = itertools.count()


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
    global run, _declared_by
    for option in sorted(options.keys() - _IGNORED_OPTIONS):
        if options[option]:
            warn_unsupported(f"init({option}=...)")
    if run is not None and _declared_by == os.getpid():
        if reinit == "create_new":
            warn_unsupported("keeping two runs open at once")
        in_notebook = reinit in (None, "default") and "ipykernel" in sys.modules
        if not (in_notebook or reinit in (True, "finish_previous", "create_new")):
            if reinit != "return_previous":
                warn_once("init", f"run {run.id} goes on; call finish before the next init.")
            return run
        run.finish()
    if isinstance(resume, str) and resume not in _RESUME_MODES:
        id = id or resume

    _take_assigned_config()
    settings = {
        key: value
        for key, value in (_early_config | settings_in(config)).items()
        if key in (config_include_keys or [key]) and key not in (config_exclude_keys or ())
    }
    _early_config.clear()
    if tags is None:
        tags = filter(None, map(str.strip, os.environ.get("WANDB_TAGS", "").split(",")))
    given = UpdateEvent(
        name=_text(name, "WANDB_NAME"),
        project=_text(project, "WANDB_PROJECT"),
        group=_text(group, "WANDB_RUN_GROUP"),
        notes=_text(notes, "WANDB_NOTES"),
        add_tags=tag_tuple(tags),
        config=settings,
    )
    if run is None or mode == "disabled":
        run_id = None if id is None else _stored_id(str(id))
        run = _open(run_id, resume, given.name, disabled=mode == "disabled", declares=True)
        run.id = str(id) if run.id == run_id else run.id
    elif (enclosing := enclosing_run()) is not None:
        _join(enclosing, None, declares=True)
    run.declare(given, job_type, config_include_keys, config_exclude_keys)
    run.entity = entity
    _declared_by = os.getpid()
    return run


def _text(given: object, variable: str) -> str | None:
    return os.environ.get(variable) or None if given in (None, "") else str(given)


def _stored_id(given: str) -> str:
    """The id in the data folder. W&B takes ids such as `exp 1`, which are made fit for a path."""
    if is_run_id(given) or not re.fullmatch(r"[^:;,#?/']+", given):
        return given
    readable = "-".join(re.findall(r"[A-Za-z0-9_]+", given))[:100]
    digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:8]
    return f"{readable}-{digest}".lstrip("-")


def _take_assigned_config() -> None:
    """`wandb.config = {...}` is common, and leaves a plain dict in place of the run's config."""
    if (assigned := vars(sys.modules["tracker"]).pop("config", None)) is not None:
        __getattr__("config").update(assigned)


def _open(
    run_id: str | None, resume: object, name: str | None, disabled: bool, declares: bool
) -> Run:
    known = Description(name=name or default_name(sys.orig_argv or ["python"]))
    if disabled:
        return Run(run_id or generate_id(), known, None, _forget)
    data, rank, enclosing = DataFolder.from_environment(), own_rank(), enclosing_run()
    earlier, step = None, 0
    if run_id is not None:
        from tracker.api.resume import find_resumed
        from tracker.logs.reader import NewerFormat

        try:
            earlier, step = find_resumed(data, run_id, resume, rank)
        except NewerFormat as error:
            warn(f"{error} The job goes on unrecorded.")
            return Run(run_id, known, None, _forget)
    if earlier is not None:
        known = replace(earlier, name=earlier.name or known.name)
    if enclosing is not None:
        recording = _join(enclosing, run_id, declares)
    else:
        try:
            run_id = run_id or shared_run_id(data.path, next(_started))
            recording = StandaloneRecording(data, run_id, rank)
        except (TrackerError, OSError) as error:
            warn(f"{str(error).rstrip('.')}. The job goes on unrecorded.")
            return Run(run_id or generate_id(), known, None, _forget)
        recording.probe.guard.run(recording.writer.name, recording.begin, known.name)
        if not rank:
            warn(f"recording run {name or known.name} ({recording.folder.name}) in {data.path}")
    recording.probe.when_imported(recording.metrics, "torch._dynamo", _hide_from_dynamo)
    return Run(recording.folder.name, known, recording, _forget, step, resumed=earlier is not None)


@functools.cache
def _hide_from_dynamo(dynamo: Any) -> None:
    """In compiled code `log` is one graph break, where dynamo would compile our code as well."""
    Run.log = dynamo.disable(Run.log)  # type: ignore[method-assign]
    dynamo.eval_frame.skip_code(log.__code__)


def _join(folder: Path, asked_id: str | None, declares: bool) -> Recording:
    recording = Recording(folder)
    if declares:
        recording.declare(asked_id)
    if asked_id not in (None, (own := recording.folder.name)) and not own_rank():
        warn_once("join", f"this process is part of run {own}, and not of {asked_id}.")
    return recording


def _forget(finished: Run) -> None:
    global run, _declared_by, _has_finished
    if run is finished:
        run, _declared_by, _has_finished = None, None, True


def rejoin(run_id: str, name: str, config: Config) -> Run:
    """A run that was pickled, to be handed to a child process or kept in a checkpoint."""
    global run
    if run is not None and run.id == run_id:
        return run
    known, enclosing = Description(name=name, config=config), enclosing_run()
    if enclosing is None or enclosing.name != _stored_id(run_id):
        return Run(run_id, known, None, _forget)
    run = Run(run_id, known, Recording(enclosing), _forget)
    return run


# Checkpoints that hold a run refer to `rejoin`, so its name and module must stay.
copyreg.pickle(Run, lambda run: (rejoin, (run.id, run.name, run.config)))


def _current() -> Run | None:
    """Logging with no `init` starts a run, so that nothing is lost."""
    global run
    if _has_finished and enclosing_run() is None:
        warn_once("finished", "the run has finished; nothing is logged until the next init.")
    else:
        run = _open(None, None, None, disabled=False, declares=False)
    return run


def log(data: Any, step: Any = None, commit: bool | None = None, sync: Any = None) -> None:
    """Record a dict of numbers, tensors, text, histograms and images."""
    current = run or _current()
    if current is not None:
        current.log(data, step, commit)


def define_metric(name: str, *args: Any, **options: Any) -> None:
    """Choose what the summary keeps of a key: `summary="min"`, `"max"`, `"mean"` and so on."""
    if (current := run or _current()) is not None:
        current.define_metric(name, *args, **options)


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run. The end of the process does so too."""
    if run is not None:
        _take_assigned_config()
        run.finish(exit_code)


def init_for_logger(options: dict[str, Any]) -> Run:
    """For a framework's logger. With no options, a run that the script has started is taken."""
    return init(**options) if options else init(reinit="return_previous")


def generate_id(length: int = 10) -> str:
    return secrets.token_hex(length)[:length]
