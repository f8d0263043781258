"""Records what a script sends to TensorBoard or to the W&B client, once they have taken it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

from ...core import Instrument, Probe
from ...events import RunEvent, UpdateEvent
from ...trials.instrument import Trials
from ...trials.side_runs import SideRun
from ..code.sources import Sources
from .alerts import AlertLimiter
from .definitions import define_chart
from .description import DescriptionWriter
from .metrics import Metrics
from .summary import statistics_in
from .values import entries, plain, whole_number
from .wandb_media import WandbMedia


class StepCounter:
    """Counts a script's own steps the way that W&B does."""

    def __init__(self, current: int = 0) -> None:
        self.current = current

    def advance(self, step: int | None, commit: bool | None) -> int:
        """The step of one call. A step that is given stays open unless it is committed."""
        if step is None:
            step, commit = self.current, commit is None or commit
        if step >= self.current:
            self.current = step + 1 if commit else step
        return step


class _LoggerHook(Instrument):
    def after(self, holder: Any, method: str, action: Callable[..., None]) -> None:
        self.probe.wrap_plain(self, holder, method, after=action)

    def record(self, data: Any, step: int) -> None:
        self.probe.instrument(Metrics).record(data, step, self.name)

    def describe(self, update: UpdateEvent) -> None:
        self.probe.instrument(DescriptionWriter).describe(update)


class TensorBoardHook(_LoggerHook):
    name = "tensorboard"

    def attach(self) -> None:
        for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            self.probe.when_imported(self, module, self._hook_writer)

    def _hook_writer(self, module: Any) -> None:
        self.after(module.SummaryWriter, "add_scalar", self._scalar)
        self.after(module.SummaryWriter, "add_scalars", self._scalars)
        self.after(module.SummaryWriter, "add_hparams", self._hparams)

    # The parameters bear the writers' own names, since scripts pass them by keyword too.
    def _scalar(
        self, _: None, writer: Any, tag: str, scalar_value: Any, global_step: Any = None,
        *more: Any, **options: Any,
    ) -> None:  # fmt: skip
        self.record({tag: scalar_value}, whole_number(global_step) or 0)

    def _scalars(
        self, _: None, writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None,
        *more: Any, **options: Any,
    ) -> None:  # fmt: skip
        values = {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}
        self.record(values, whole_number(global_step) or 0)

    def _hparams(self, _: None, writer: Any, hparam_dict: Any, *more: Any, **options: Any) -> None:
        self.describe(UpdateEvent(config=hparam_dict))


class _ClientRun:
    """One run of the W&B client, and where its values go."""

    def __init__(self, run: Any, probe: Probe) -> None:
        self.run, self.probe = run, probe
        self.metrics, self.writer = probe.instrument(Metrics), probe.instrument(DescriptionWriter)
        self.counter = StepCounter((run.resumed and whole_number(run.step)) or 0)
        self.media, self.alerts = WandbMedia(self.metrics), AlertLimiter()
        self.last_step: int | None = None


class WandbHook(_LoggerHook):
    name = "wandb"

    def attach(self) -> None:
        self._open: list[_ClientRun] = []
        self.probe.when_imported(self, "wandb", self._hook_client)

    def _hook_client(self, wandb: Any) -> None:
        # The client leaves folders named wandb behind, which import as empty packages.
        if not hasattr(wandb, "sdk"):
            return
        self.after(wandb, "init", functools.partial(self._started, wandb))
        for method in ("__setitem__", "__setattr__", "update", "setdefaults"):
            self.after(wandb.sdk.wandb_config.Config, method, self._configured)
        self.after(wandb.sdk.wandb_summary.Summary, "update", self._summarised)
        if wandb.run is not None:
            self._started(wandb, wandb.run)

    def _started(self, wandb: Any, run: Any, /, *args: Any, **options: Any) -> None:
        if run is None or any(own.run is run for own in self._open):
            return
        own = _ClientRun(run, self._probe_for(wandb, run, options))
        self._open.append(own)
        for method in ("finish", "_finish"):  # the end of a `with` block calls only the second
            if hasattr(run, method):
                self.after(run, method, functools.partial(self._finished, own))
        # On the run itself: a disabled one has a `log` of its own.
        self.after(run, "log", functools.partial(self._logged, own))
        self.after(run, "define_metric", functools.partial(self._defined, own))
        self.after(run, "alert", functools.partial(self._alerted, own))
        if wandb.run is run:
            wandb.log, wandb.define_metric, wandb.alert = run.log, run.define_metric, run.alert
        own.probe.guard.run(Sources.name, own.probe.instrument(Sources).on_client_init, options)
        own.writer.on_init(options.get("config_include_keys"), options.get("config_exclude_keys"))
        job_type = {"job_type": options["job_type"]} if options.get("job_type") else {}
        update = UpdateEvent(
            name=options.get("name"),
            project=options.get("project"),
            group=options.get("group"),
            notes=options.get("notes"),
            add_tags=options.get("tags") or (),
            config=job_type | (entries(run.config) or {}),
        )
        own.writer.describe(update)

    def _probe_for(self, wandb: Any, run: Any, options: dict[str, Any]) -> Probe:
        """The process's own, unless the client keeps the run that has it open."""
        trials, name = self.probe.instrument(Trials), options.get("name")
        holders = [own for own in self._open if own.probe is self.probe]
        is_beside = holders and (wandb.run is not run or _is_apart(holders[0]))
        if is_beside and (label := trials.side_label(options.get("id"), name)):
            side = trials.side_runs.open(trials.open_label(label))
            side.emit(RunEvent(name=str(name or run.name or run.id)))
            return side
        self._open = [own for own in self._open if own not in holders]
        self.probe.guard.run(trials.name, trials.declare, options.get("id"))
        return self.probe

    def _logged(
        self, own: _ClientRun, _: None, data: Any, step: Any = None, commit: Any = None,
        *more: Any, **options: Any,
    ) -> None:  # fmt: skip
        step = own.last_step = own.counter.advance(whole_number(step), commit)
        own.media.record(own.metrics.record(data, step, self.name), step)

    def _alerted(
        self, own: _ClientRun, _: None, title: Any, text: Any, level: Any = None,
        wait_duration: Any = None,
    ) -> None:  # fmt: skip
        with contextlib.suppress(TypeError, ValueError):  # a disabled run takes any arguments
            if event := own.alerts.event(title, text, level, wait_duration):
                event.step = own.last_step
                own.metrics.emit(event)

    def _finished(
        self, own: _ClientRun, _: None, exit_code: Any = None, *more: Any, **options: Any
    ) -> None:
        if own not in self._open:
            return
        self._open.remove(own)
        trials, code = self.probe.instrument(Trials), whole_number(exit_code) or 0
        own.metrics.write_summary()
        if isinstance(own.probe, SideRun):
            trials.side_runs.finish(own.probe, code)
        else:
            self.probe.guard.run(trials.name, trials.finish, code)

    def _defined(self, own: _ClientRun, _: Any, name: str, *more: Any, **options: Any) -> None:
        of_chart = ("step_metric", "step_sync", "hidden")
        options.update(zip((*of_chart, "summary", "overwrite"), more))
        overwrite = options.get("overwrite") is True  # older clients have `goal` in its place
        step_metric, step_sync, hidden = map(options.get, of_chart)
        define_chart(own.probe, name, step_metric, step_sync, hidden, overwrite)
        if options.get("summary"):
            statistics = statistics_in(options["summary"], options.get("goal"))
            if statistics is not None:
                own.metrics.summary.define(name, statistics)

    def _configured(self, _: None, config: Any, /, *args: Any, **options: Any) -> None:
        if own := next((own for own in self._open if own.run.config is config), None):
            changed = entries(config) or {}
            if args and isinstance(args[0], str) and args[0] in changed:
                changed = {args[0]: changed[args[0]]}
            own.writer.describe(UpdateEvent(config=changed))

    def _summarised(self, _: None, summary: Any, /, *args: Any, **options: Any) -> None:
        own = next((own for own in self._open if own.run.summary is summary), None)
        if own is not None and (values := args[0] if args else options.get("d")):
            own.metrics.set_summary(plain(values))


def _is_apart(own: _ClientRun) -> bool:
    return getattr(getattr(own.run, "settings", None), "reinit", None) == "create_new"
