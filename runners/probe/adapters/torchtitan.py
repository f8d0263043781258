"""torchtitan's trainer: its loss, which torch's backward passes count twice, and its steps."""

from __future__ import annotations

from typing import Any

from ..core import Step
from ..device.readback import fetch_number, then
from .adapter import Adapter


class TorchTitan(Adapter):
    name = "torchtitan"
    modules = ("torchtitan.trainer",)

    _job_step: int | None = None  # of the trainer's step that is under way

    def hook(self, module: Any) -> None:
        wrap, trainer = self.probe.wrap, module.Trainer
        wrap(self, trainer, "train_step", self._before_step, self._after_step)
        wrap(self, trainer, "forward_backward_step", after=self._passed)

    def _before_step(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._job_step, sizes = int(trainer.step), trainer.parallel_dims
        self._terms: list[Any] = []
        # Each rank divides by the tokens of all, so its loss is one term of their sum.
        self._ranks = sizes.dp_replicate * sizes.dp_shard * sizes.cp

    def _passed(self, loss: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        has_loss = not trainer.parallel_dims.pp_enabled or trainer.pp_has_last_stage
        if self._job_step is not None and has_loss:
            self._terms.append(fetch_number(loss))

    def after_update(self, step: Step) -> None:
        if self._job_step is not None:
            step.event.job_step = self._job_step
            if self._terms:
                step.event.loss = then(lambda n, *own: n * sum(own), self._ranks, *self._terms)

    def _after_step(self, *args: Any, **kwargs: Any) -> None:
        self._job_step = None
