"""What the adapters share of frameworks that run the loop, and log metrics of their own."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Callable

from ..core import Step
from ..device.readback import Late, resolve
from ..hooks.like_importlib_bootstrap import surrounded
from ..instruments.script.description import DescriptionWriter
from ..instruments.script.metrics import Metrics
from ..instruments.script.values import whole_number
from .adapter import Adapter


class TrainerAdapter(Adapter):
    def attach(self) -> None:
        self.on_fork()
        super().attach()

    def on_fork(self) -> None:
        self._ahead: int | None = None  # the framework's count of steps, less the probe's
        self._job_step: Any = 0
        self._unplaced = 0

    def hear(
        self,
        holder: Any,
        attribute: str,
        before: Callable[..., None] | None = None,
        after: Callable[[], None] | None = None,
        failed: Callable[[BaseException], None] | None = None,
    ) -> None:
        """Like `probe.wrap`, which needs torch. `before` runs ahead of the framework's loggers."""
        run = functools.partial(self.probe.guard.run, self.name)

        def fail(error: BaseException, /, *args: Any, **kwargs: Any) -> None:
            if failed is not None and isinstance(error, Exception):
                run(failed, error)

        enter = before and functools.partial(run, before)
        leave = after and (lambda *args, **kwargs: run(after))
        setattr(holder, attribute, surrounded(getattr(holder, attribute), enter, leave, fail))

    def steps_done(self) -> int | None:
        """The framework's own count of steps, if it is training now and keeps one."""
        return None

    def on_baseline(self, step: Step) -> None:
        self._ahead = self.steps_done()

    def after_update(self, step: Step) -> None:
        if self._ahead is not None:
            step.event.job_step = step.number + self._ahead
        self._job_step = step.number if step.event.job_step is None else step.event.job_step

    def record(self, values: Any, step: Any = None) -> None:
        """With no step, values stand at the job's own; in a job that takes none, they count up."""
        if isinstance(values, Mapping) and self.probe.log.folder is not None:
            if (place := whole_number(step)) is None:
                place = self._place()
            metrics = self.probe.instrument(Metrics)
            metrics.mind_echoes()
            metrics.record(values, place, self.name)

    def _place(self) -> int:
        if not self.probe.completed:
            self._unplaced += 1
            return self._unplaced - 1
        if isinstance(self._job_step, Late) and not self._job_step.ready():
            return self.probe.completed
        return int(resolve(self._job_step))

    def describe(self, config: Any, **fields: Any) -> None:
        self.probe.instrument(DescriptionWriter).suggest(config, **fields)
