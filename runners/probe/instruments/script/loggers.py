"""Records what a script sends to TensorBoard or to the W&B client, once they have taken it."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ...core import Instrument
from ...events import UpdateEvent
from ...trials.instrument import Trials
from .description import DescriptionWriter
from .metrics import Metrics
from .summary import statistics_in
from .values import entries, plain, whole_number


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


class WandbHook(_LoggerHook):
    name = "wandb"
    _run: Any = None  # the client's latest

    def attach(self) -> None:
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
        if run is None or run is self._run:
            return
        self._run, trials = run, self.probe.instrument(Trials)
        self.probe.guard.run(trials.name, trials.declare, options.get("id"))
        for method in ("finish", "_finish"):  # the end of a `with` block calls only the second
            if hasattr(run, method):
                self.after(run, method, self._finished)
        counter = StepCounter((run.resumed and whole_number(run.step)) or 0)
        # On the run itself: a disabled one has a `log` of its own.
        self.after(run, "log", functools.partial(self._logged, counter))
        self.after(run, "define_metric", self._defined)
        if wandb.run is run:
            wandb.log, wandb.define_metric = run.log, run.define_metric
        keys = options.get("config_include_keys"), options.get("config_exclude_keys")
        self.probe.instrument(DescriptionWriter).on_init(*keys)
        update = UpdateEvent(
            name=options.get("name"),
            project=options.get("project"),
            group=options.get("group"),
            notes=options.get("notes"),
            add_tags=options.get("tags") or (),
            config=entries(run.config),
        )
        self.describe(update)

    def _logged(
        self, counter: StepCounter, _: None, data: Any, step: Any = None, commit: Any = None,
        *more: Any, **options: Any,
    ) -> None:  # fmt: skip
        self.record(data, counter.advance(whole_number(step), commit))

    def _finished(self, _: None, exit_code: Any = None, *more: Any, **options: Any) -> None:
        trials = self.probe.instrument(Trials)
        self.probe.instrument(Metrics).write_summary()
        self.probe.guard.run(trials.name, trials.finish, whole_number(exit_code) or 0)

    def _defined(self, _: Any, name: str, *more: Any, **options: Any) -> None:
        options.update(zip(("step_metric", "step_sync", "hidden", "summary"), more))
        if options.get("summary"):
            statistics = statistics_in(options["summary"], options.get("goal"))
            if statistics is not None:
                self.probe.instrument(Metrics).summary.define(name, statistics)

    def _configured(self, _: None, config: Any, /, *args: Any, **options: Any) -> None:
        if self._run is not None and config is self._run.config:
            changed = entries(config) or {}
            if args and isinstance(args[0], str) and args[0] in changed:
                changed = {args[0]: changed[args[0]]}
            self.describe(UpdateEvent(config=changed))

    def _summarised(self, _: None, summary: Any, /, *args: Any, **options: Any) -> None:
        if self._run is not None and (values := args[0] if args else options.get("d")):
            self.probe.instrument(Metrics).set_summary(plain(values))
