"""The run as a script sees it."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

from tracker.analysis.description import Description
from tracker.api.code import finish_code, log_code
from tracker.api.config import Config, Summary, default_settings
from tracker.api.files import SavedFiles
from tracker.api.opening import stored_id
from tracker.api.recording import Keys, Recording, lock, own_rank
from tracker.api.restore import restore
from tracker.api.resume import logged_before
from tracker.api.run_media import holds_media, log_media
from tracker.api.settings import tag_tuple
from tracker.api.unsupported import ON_RUN, Unsupported, warn_unsupported
from tracker.api.warning import warn_once
from tracker.api.watch import unwatch, watch
from tracker.errors import TrackerError
from tracker.runners.probe.events import DefineMetricEvent, UpdateEvent
from tracker.runners.probe.instruments.script.alerts import AlertLimiter
from tracker.runners.probe.instruments.script.definitions import define_chart
from tracker.runners.probe.instruments.script.loggers import StepCounter
from tracker.runners.probe.instruments.script.summary import statistics_in
from tracker.runners.probe.instruments.script.values import MAX_INTEGER, plain, whole_number

SOURCE = "tracker"


class Run:
    """Made by `tracker.init`. Without a recording it is disabled, and writes nothing."""

    entity: str | None = None
    url = project_url = sweep_id = sweep_url = None  # W&B's server gives these
    offline = True

    def __init__(
        self,
        run_id: str,
        description: Description,
        recording: Recording | None,
        on_finish: Callable[[Run], None],
        step: int = 0,
        resumed: bool = False,
    ) -> None:
        self.id = run_id
        self.project, self.group = description.project, description.group
        self.job_type: str | None = None
        self.resumed, self.disabled = resumed, recording is None
        self.start_time, self.starting_step = time.time(), step
        self._name, self._notes = description.name, description.notes
        self._tags = tuple(description.tags)
        self._recording, self._on_finish, self._finished = recording, on_finish, False
        self._folder = recording.files if recording else None
        self._counter = StepCounter(step)
        self._config = Config(description.config.items(), self._set_config)
        self._summary = Summary(description.summary.items(), self._set_summary)
        self._last_logged = (step - 1, self.start_time) if step else None
        self._has_defined, self._alerts = False, AlertLimiter()
        self._saved: SavedFiles | None = None

    @property
    def recording(self) -> Recording | None:
        return self._recording

    def declare(self, given: UpdateEvent, job_type: Any, include: Keys, exclude: Keys) -> None:
        """Take what `init` was told."""
        if self._recording is not None:
            self._recording.filter_config(include, exclude)
        self._name, self._notes = given.name or self._name, given.notes or self._notes
        self.project, self.group = given.project or self.project, given.group or self.group
        self.job_type = job_type
        given.add_tags = self._tags = tag_tuple([*self._tags, *given.add_tags])
        # A resumed run's config is written again, since it outranks this attempt's arguments too.
        config = default_settings() | self._config | (given.config or {})
        dict.update(self._config, config)
        given.config = ({} if job_type is None else {"job_type": job_type}) | config
        self._describe(given)

    def log(
        self, data: Any, step: Any = None, commit: bool | None = None, sync: Any = None
    ) -> None:
        """Record a dict of values. Its numbers are in the log when the call returns."""
        is_plain = step is None or (type(step) is int and 0 <= step < MAX_INTEGER)
        if not is_plain and (step := whole_number(step)) is None:
            warn_once("step", "a step that is no whole number is replaced by the run's own count.")
        if type(data) is not dict and not isinstance(data, Mapping):
            warn_once("log", f"log takes a dict, not a {type(data).__name__}; nothing is logged.")
            return
        step = self._counter.advance(step, commit)
        self._last_logged = step, time.time()
        recording = self._recording
        if recording is not None:
            metrics = recording.metrics
            others = recording.probe.guard.run(metrics.name, metrics.record, data, step, SOURCE)
            if others:
                log_media(recording, others, step)
        elif self.disabled:
            self._summary.update(data)
        else:
            warn_once("finished", f"run {self.id} has finished; what is logged to it is dropped.")

    def define_metric(
        self,
        name: str,
        step_metric: Any = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> DefineMetricEvent:
        """Choose the x axis and the summary of a key, or of the keys that start like `val/*`."""
        if summary is not None:
            self._define_summary(str(name), summary, goal)
        probe = self._recording.probe if self._recording else None
        return define_chart(probe, name, step_metric, step_sync, hidden, overwrite)

    def _define_summary(self, name: str, summary: str, goal: str | None) -> None:
        if self._recording is None:
            return
        if (statistics := statistics_in(summary, goal)) is None:
            warn_unsupported(f"define_metric(summary={summary!r})")
            return
        if not self._has_defined:
            self._has_defined = True
            self._resume_statistics(self._recording)
        self._recording.metrics.summary.define(name, statistics)

    def _resume_statistics(self, recording: Recording) -> None:
        """The best value of a resumed or restarted run may lie in an earlier attempt."""
        log = recording.probe.log
        rank = log.rank or own_rank() or 0
        try:
            recording.metrics.summary.resume(logged_before(recording.folder, rank, log.path))
        except (OSError, TrackerError) as error:
            warn_once("resume", f"the summary leaves out earlier attempts ({error}).")

    def alert(self, title: Any, text: Any, level: Any = None, wait_duration: Any = None) -> None:
        try:
            event = self._alerts.event(title, text, level, wait_duration)
        except (TypeError, ValueError) as error:
            warn_once("alert", f"an alert is not sent: {error}. The job goes on.")
            return
        if event is not None and (recording := self._recording) is not None:
            event.step = self._last_logged[0] if self._last_logged else None
            recording.probe.guard.run(recording.metrics.name, recording.metrics.emit, event)

    def save(
        self, glob_str: Any = None, base_path: Any = None, policy: str = "live", glob: bool = True
    ) -> list[str]:
        """Keep a copy of the files that match."""
        if self._recording is None or glob_str is None:
            return []
        self._saved = self._saved or SavedFiles(self._recording)
        return self._saved.save(glob_str, base_path, policy, glob)

    def log_code(
        self, root: Any = ".", name: Any = None, include_fn: Any = None, exclude_fn: Any = None
    ) -> None:
        """Record the code under `root` too, whether or not the job has imported it."""
        if self._recording is not None:
            log_code(self._recording, root, include_fn, exclude_fn)

    def restore(
        self, name: str, run_path: str | None = None, replace: bool = False, root: Any = None
    ) -> TextIO | None:
        """A file that this run, or another, has saved."""
        if self.disabled:
            return None
        return restore(name, run_path or stored_id(self.id), replace, root or self.dir)

    def watch(self, models: Any = None, optimizer: Any = None, *args: Any, **options: Any) -> Any:
        """As `tracker.watch`, until this run finishes."""
        return watch(models, optimizer, *args, **options, run=self)

    def unwatch(self, models: Any = None, *args: Any, **options: Any) -> None:
        """Stop this run's histograms of these models, or of all."""
        if self._recording is not None:
            unwatch(models, run=self)

    def _destination(self) -> tuple[Any, int] | None:
        """Of its histograms."""
        return None if self._recording is None else (self._recording.metrics, self.step)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        with lock:
            if self._finished:
                return
            self._finished = True
            if self._recording is not None:
                recording, self._recording = self._recording, None
                if self._saved is not None:
                    self._saved.close()
                finish_code(recording)
                recording.end(whole_number(exit_code) or 0)
                self._refresh_summary(recording)
            self._on_finish(self)

    join = finish

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SystemExit):
            self.finish(error.code if isinstance(error.code, int) else int(error.code is not None))
        else:
            self.finish(int(error is not None))

    @property
    def config(self) -> Config:
        return self._config

    @config.setter
    def config(self, source: Any) -> None:
        self._config.update(source)

    @property
    def summary(self) -> Summary:
        self._refresh_summary(self._recording)
        return self._summary

    def _refresh_summary(self, recording: Recording | None) -> None:
        if recording is not None:
            kept = recording.metrics.summary
            self._summary.refresh(kept.values, kept.statistic_of)
        if self._last_logged is not None:
            step, now = self._last_logged
            runtime = now - self.start_time
            self._summary.refresh({}, {}, _step=step, _timestamp=now, _runtime=runtime)

    @property
    def step(self) -> int:
        return self._counter.current

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name
        self._describe(UpdateEvent(name=None if name is None else str(name)))

    @property
    def notes(self) -> str | None:
        return self._notes

    @notes.setter
    def notes(self, notes: str) -> None:
        self._notes = notes
        self._describe(UpdateEvent(notes=None if notes is None else str(notes)))

    @property
    def tags(self) -> tuple[str, ...]:
        return self._tags

    @tags.setter
    def tags(self, tags: Iterable[str]) -> None:
        before, self._tags = self._tags, tag_tuple(tags)
        removed = sorted({*before} - {*self._tags})
        self._describe(UpdateEvent(add_tags=self._tags, remove_tags=removed))

    @property
    def dir(self) -> str:
        """A folder for the script's own files."""
        if self._recording is not None:
            self._folder = self._recording.files
            self._saved = self._saved or SavedFiles(self._recording)
        elif self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="tracker-"))
        self._folder.mkdir(parents=True, exist_ok=True)
        return str(self._folder)

    @property
    def path(self) -> str:
        return "/".join(filter(None, [self.project, self.id]))

    sync_dir = dir

    @property
    def config_static(self) -> Config:
        return Config(self._config.items())

    def project_name(self) -> str:
        return self.project or ""

    def get_url(self) -> None:
        return None

    get_project_url = get_sweep_url = get_url

    def _describe(self, update: UpdateEvent) -> None:
        if self._recording is not None:
            self._recording.describe(update)

    def _set_config(self, values: dict[str, Any]) -> None:
        self._describe(UpdateEvent(config=values))

    def _set_summary(self, values: dict[str, Any]) -> None:
        if self._recording is not None:
            metrics = self._recording.metrics
            media = {key: value for key, value in values.items() if holds_media(value)}
            log_media(self._recording, media.items(), self.step)
            rest = plain({key: value for key, value in values.items() if key not in media})
            self._recording.probe.guard.run(metrics.name, metrics.set_summary, rest)

    def __getattr__(self, name: str) -> Unsupported:
        if name not in ON_RUN:
            raise AttributeError(f"a run has no attribute {name!r}")
        return Unsupported(name)

    def __repr__(self) -> str:
        return f"<Run {self.name} ({self.id})>"
