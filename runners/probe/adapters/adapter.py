"""The base classes of adapters."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ..backends.torch_steps import TorchSteps
from ..core import Instrument, Step
from ..device.readback import is_ready, resolve
from ..instruments.script.description import DescriptionWriter
from ..instruments.script.metrics import Metrics
from ..instruments.script.values import whole_number
from ..instruments.training.engines import Engines
from ..instruments.training.losses import Losses


class Adapter(Instrument):
    """What the probe knows of one framework. It is an instrument, so a failure turns it off."""

    modules: tuple[str, ...] = ()  # the framework's; the probe never imports them itself

    def attach(self) -> None:
        self.engines, self.losses = self.probe.instrument(Engines), self.probe.instrument(Losses)
        self.steps = self.probe.instrument(TorchSteps)
        self.probe.set_idle(self, True)
        for module in self.modules:
            self.probe.when_imported(self, module, self._imported)

    def _imported(self, module: Any) -> None:
        self.probe.set_idle(self, False)
        self.hook(module)

    def hook(self, module: Any) -> None:
        """The job has imported one of `modules`: surround its functions with `probe.wrap`."""
        raise NotImplementedError


def ranks_of(group: Any) -> list[int]:
    """The global ranks in a process group; None is the default one."""
    dist = sys.modules["torch.distributed"]
    return list(dist.get_process_group_ranks(dist.group.WORLD if group is None else group))


class TrainerAdapter(Adapter):
    """For a framework that runs the loop, and logs metrics of its own."""

    def attach(self) -> None:
        self.on_fork()
        super().attach()

    def on_fork(self) -> None:
        self._ahead: int | None = None  # the framework's count of steps, less the probe's
        self._job_step: Any = None  # of the latest step
        self._unplaced = 0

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
            metrics.deduplicate()
            metrics.record(values, place, self.name)

    def _place(self) -> int:
        if not self.probe.completed:
            self._unplaced += 1
            return self._unplaced - 1
        if self._job_step is None or not is_ready(self._job_step):
            return self.probe.completed
        return int(resolve(self._job_step))

    def describe(self, config: Any, name: Any = None, project: Any = None) -> None:
        self.probe.instrument(DescriptionWriter).suggest(config, name=name, project=project)
