"""Records the loss: what the step's backward passes start from, or a pipeline schedule's mean."""

from __future__ import annotations

from typing import Any

from ..instrument import Instrument, Step
from ..readback import Late, fetch, then
from ..tensors import local
from .scalers import Scalers

MOST_KEPT = 4096  # a process may run backward passes for ever and never step


class Losses(Instrument):
    name = "loss"

    def attach(self) -> None:
        self._scalers = self.probe.instrument(Scalers)
        self._forget()
        self.probe.when_imported(self, "torch.distributed.pipelining.schedules", self._hook)

    def _forget(self) -> None:
        self._backwards = 0
        self._losses: list[Any] = []
        self._microbatches: list[Any] = []
        self._expected: Any = None

    def expect(self, loss: Any, divisor: float = 1.0) -> None:
        """A framework will scale this loss, in its own way, for the next backward pass."""
        if _is_scalar(loss):
            self._expected = fetch(lambda value: float(value) / divisor, local(loss))

    def _hook(self, schedules: Any) -> None:
        # Zero-bubble schedules never call `backward` on the last stage.
        self.probe.wrap(self, schedules._PipelineSchedule, "_compute_loss", after=self._scheduled)

    def _scheduled(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        if _is_scalar(loss) and loss.requires_grad:
            self._microbatches.append(self._scalers.unscaled(loss))
            del self._microbatches[:-MOST_KEPT]

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        if self.probe.journal.folder is None:  # between two runs, where no step is recorded
            self._forget()
            return
        self._backwards += 1
        expected, self._expected = self._expected, None
        if expected is not None:
            self._losses.append(expected)
        elif not seeded:
            self._losses += [self._scalers.unscaled(root) for root in roots if _is_scalar(root)]
        del self._losses[:-MOST_KEPT]

    def after_update(self, step: Step) -> None:
        if step.updates:
            return
        if self._microbatches:
            step.fields["loss"] = then(lambda *all: sum(all) / len(all), *self._microbatches)
            step.fields["loss_of"] = "pipeline"
        elif self._losses:
            # L-BFGS evaluates one batch many times.
            searches = type(step.optimizer).__name__ == "LBFGS"
            step.fields["loss"] = _total(self._losses[:1] if searches else self._losses)
        if self._backwards != 1:
            step.fields["backwards"] = self._backwards
        self._forget()

    def on_fork(self) -> None:
        self._forget()


def _total(losses: list[float | Late]) -> Any:
    return losses[0] if len(losses) == 1 else then(lambda *parts: sum(parts), *losses)


def _is_scalar(value: Any) -> bool:
    if not hasattr(value, "numel") or (own := local(value)) is None:
        return False
    return bool(own.numel() == 1 and own.is_floating_point())
