"""Records the loss: what the update's backward passes start from, or a pipeline schedule's mean."""

from __future__ import annotations

from typing import Any

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...device.readback import fetch, then
from ...device.tensors import local
from ...models.optimizers import Engine, parameters_of
from .backward_passes import MAX_KEPT, Applied, Pass, Passes, all_kept
from .grad_scaler import GradScalers


class Losses(Instrument):
    name = "loss"

    def attach(self) -> None:
        self._scalers = self.probe.instrument(GradScalers)
        self._steps = self.probe.instrument(TorchSteps)
        self.on_fork()
        self.probe.when_imported(self, "torch.distributed.pipelining.schedules", self._hook)

    def on_fork(self) -> None:
        self._passes = Passes()
        self._microbatches: list[Any] = []
        self._expected: Any = None
        # Calls of `autograd.grad`, which count in a step that has no backward pass.
        self._grads: list[tuple[Pass, set[int]]] = []
        # Of the latest step: by optimizer, its id, its passes and its loss.
        self._applied: dict[int, tuple[int, list[Pass], Any]] = {}

    def expect(self, loss: Any, divisor: float = 1.0) -> None:
        """A framework will scale this loss, in its own way, for the next backward pass."""
        if (own := _scalar(loss)) is not None:
            self._expected = fetch(lambda value: float(value) / divisor, own)

    def _hook(self, schedules: Any) -> None:
        # Zero-bubble schedules never call `backward` on the last stage.
        self.probe.wrap(self, schedules._PipelineSchedule, "_compute_loss", after=self._scheduled)

    def _scheduled(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        if (own := _scalar(loss)) is not None and loss.requires_grad:
            self._microbatches.append(self._scalers.unscaled(loss, own))
            del self._microbatches[:-MAX_KEPT]

    def _followed(self) -> list[Any]:
        live = self._steps.optimizers.live()
        return [one for one in live if not isinstance(one, Engine) or one.applies_grad]

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        if self.probe.log.folder is None:  # between two runs, where no step is recorded
            self.on_fork()
            return
        self._close()
        expected, self._expected = self._expected, None
        losses = [expected] if expected is not None else [] if seeded else self._values(roots)
        self._passes.begin(Pass(losses, seeded), self._followed())

    def after_backward(self) -> None:
        if not self._applied:  # or optimizers have stepped within the pass
            self._passes.end(self._followed())

    def after_grad(self, roots: list[Any], seeded: bool, gradients: list[tuple[Any, Any]]) -> None:
        if seeded or self.probe.log.folder is None:
            return
        inputs = {id(tensor) for tensor, _ in gradients}
        held = ((id(one), map(id, parameters_of(one))) for one in self._followed())
        if reached := {key for key, own in held if not inputs.isdisjoint(own)}:
            self._close()
            self._grads.append((Pass(self._values(roots)), reached))
            del self._grads[:-MAX_KEPT]

    def _values(self, roots: list[Any]) -> list[Any]:
        unscaled = self._scalers.unscaled
        return [unscaled(root, own) for root in roots if (own := _scalar(root)) is not None]

    def _close(self) -> None:
        """Only now, since another optimizer might have joined the step."""
        if self._applied:
            applied, self._applied, self._grads = self._applied, {}, []
            self._passes.close(applied.values())

    def after_update(self, step: Step) -> None:
        if not step.updates:
            self._close()
        passes, cleared = self._applied_in(step)
        # L-BFGS evaluates one batch many times.
        loss = _total(passes[:1] if type(step.optimizer).__name__ == "LBFGS" else passes, cleared)
        self._applied[step.optimizer_number] = id(step.optimizer), passes, loss
        if step.updates:
            self._record_each_loss(step)
            return
        if self._microbatches:
            step.event.loss = then(lambda *all: sum(all) / len(all), *self._microbatches)
            step.event.loss_of, self._microbatches = "pipeline", []
        else:
            step.event.loss = loss
        if len(passes) != 1:
            step.event.backwards = then(_unless_one, *cleared)
        self._expected = None
        self._note_cleared(step)

    def _applied_in(self, step: Step) -> Applied:
        optimizer, passes = step.optimizer, self._passes
        if not passes.pending:
            return all_kept([one for one, reached in self._grads if id(optimizer) in reached])
        if len(passes.pending) > 1:
            # FSDP1 and ZeRO 3 move their gradients aside during a forward pass.
            is_flat = step.flat and not step.flat.isdisjoint(step.held)
            if is_flat or type(optimizer).__name__ == "LBFGS":
                return all_kept(passes.pending)
        is_plain = step.plain and not (step.held and step.rows[step.held[0]].mesh)
        return passes.applied_by(optimizer, is_plain)

    def _record_each_loss(self, step: Step) -> None:
        """Each optimizer's loss, where the step's optimizers have applied different passes."""
        first, *others = (passes for _, passes, _ in self._applied.values())
        if any(passes != first for passes in others):
            numbers = list(self._applied)
            losses = (loss for _, _, loss in self._applied.values())
            step.event.losses = then(lambda *all: dict(zip(numbers, all)), *losses)

    def _note_cleared(self, step: Step) -> None:
        """Whether no gradient is left of a pass that wrote some. Scaling writes to them too."""
        event = step.event
        norm = event.grad_norm
        if norm is None or (isinstance(norm, float) and norm) or event.clipped:
            return
        is_own = event.scale is not None or isinstance(step.optimizer, Engine)
        if not is_own and self._passes.are_touched(step.optimizer):
            event.cleared = then(lambda norm: norm == 0, norm)


def _total(passes: list[Pass], cleared: list[Any]) -> Any:
    terms: list[Any] = []
    for one, is_cleared in zip(passes, cleared):
        for loss in one.losses:
            terms += loss, is_cleared
    return terms[0] if len(terms) == 2 and terms[1] is False else then(_sum_of_kept, *terms)


def _sum_of_kept(*terms: Any) -> float | None:
    kept = [loss for loss, is_cleared in zip(terms[::2], terms[1::2]) if not is_cleared]
    return sum(kept) if kept else None


def _unless_one(*cleared: bool) -> int | None:
    kept = len(cleared) - sum(cleared)
    return None if kept == 1 else kept


def _scalar(value: Any) -> Any:
    """Its `local` tensor, if that is one floating-point number."""
    own = local(value) if hasattr(value, "numel") else None
    return own if own is not None and own.numel() == 1 and own.is_floating_point() else None
