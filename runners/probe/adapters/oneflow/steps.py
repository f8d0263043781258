"""Records OneFlow's steps as the events that the instruments write for torch's."""

from __future__ import annotations

import copy
import math
import sys
import time
from typing import TYPE_CHECKING, Any

from ...backends.torch_steps import Steps
from ...core import Step
from ...instruments.budget.thinning import WHOLE_STEPS, Budget
from ...instruments.training.backward_passes import MAX_KEPT
from ...instruments.training.settings import plain_settings
from ...models.optimizers import Optimizers, parameters_of
from .checksums import Checksums
from .modules import Modules
from .optimizer import Optimizer
from .table import Table
from .tensors import numbers, scalar

if TYPE_CHECKING:
    from ...core import Probe

# OneFlow cannot show a tensor's bits on a device, so each checksum copies the tensor to the host.
DEVICE_STRIDE = 64


class Recorder:
    def __init__(self, probe: Probe, registry: Modules) -> None:
        self._probe, self._flow = probe, sys.modules["oneflow"]
        self.optimizers = Optimizers()
        self._table = Table(registry, self.optimizers)
        self._passes: list[list[Any]] = []  # the losses of each since the last step
        self._cleared: dict[int, int] = {}  # by a parameter's id, the passes before its `zero_grad`
        self._norms: list[Any] = []  # that clipping took
        self._restored = self._closure = False
        self.restart()

    def restart(self) -> None:
        """The process has a new log."""
        self._step = Step(0)
        self._open = False  # the step has not been written
        self._stepped: list[int] = []  # optimizers, since the last backward pass
        self._written: dict[Any, Any] = {}  # the last `parameters`, and each optimizer's settings
        self._rates: dict[str, Any] = {}  # of the step's optimizers
        self._said: set[str] = set()
        self._ended_at: float | None = None
        self._checksums = Checksums()
        self.optimizers.restart()

    def take_rank(self) -> None:
        env, probe = self._flow.env, self._probe
        if probe.journal.rank is None:
            size = env.get_world_size()
            probe.take_rank((env.get_rank(), size) if size > 1 else None)
            if size > 1 and probe.journal.rank is not None:
                probe.emit("group", name="oneflow", ranks=list(range(size)))

    def leave_unchecked(self, what: str) -> None:
        if what not in self._said and self._probe.journal.rank == 0:
            self._said.add(what)
            self._probe.emit("warning", message=what)

    def before_backward(self, *args: Any, **kwargs: Any) -> None:
        if self._is_eager():
            self._stepped, self._norms = [], []
            self._ended_at = self._ended_at or time.perf_counter()
            self._probe.flush()
            self._checksums.before_backward()

    def after_backward(
        self, _: None, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_eager():
            roots = tensors if isinstance(tensors, (list, tuple)) else [tensors]
            losses = map(scalar, roots if grad_tensors is None else ())
            if len(self._passes) == MAX_KEPT:
                self._passes, self._cleared = [], {}
            self._passes.append([loss for loss in losses if loss is not None])

    def clipped(
        self, norm: Any, parameters: Any, max_norm: Any, norm_type: Any = 2, *a: Any, **k: Any
    ) -> None:
        if norm_type == 2 and self._is_eager():
            self._norms.append(scalar(norm))

    def cleared(self, _: None, holder: Any, *args: Any, **kwargs: Any) -> None:
        self._checksums.cleared()
        if self._passes:
            is_module = isinstance(holder, self._flow.nn.Module)
            held = holder.parameters() if is_module else parameters_of(Optimizer(holder))
            self._cleared.update(dict.fromkeys(map(id, held), len(self._passes)))

    def restored(self, *args: Any, **kwargs: Any) -> None:
        self._restored = True

    def before_step(self, optimizer: Optimizer, closure: bool) -> None:
        if not self._is_recording():
            return
        if not self._written:
            self._begin(optimizer)
        # A closure computes the gradients inside the step, so they can only be read after it.
        self._closure = closure
        if closure:
            self._checksums.read_sentinel(self._table.parameters(optimizer))
        else:
            self._enter(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._is_recording():
            return
        if self._closure:
            self._enter(optimizer)
        step, probe = self._step, self._probe
        self.optimizers.note_step(optimizer, self._stepped)
        self._stepped.append(step.optimizer_number)
        if self._is_measured(step):
            self._checksums.weights(step, self._table.parameters(optimizer), self._detailed(step))
        self._checksums.used(step.optimizer_number, optimizer)
        if not step.updates:
            self._add_totals(step.fields, optimizer)
        step.fields["optimizers"] = None if self._stepped == [0] else list(self._stepped)
        step.updates += 1
        probe.completed = step.number
        if self._open:
            probe.hold_step(step.event)
            if not self.optimizers.may_follow(self._stepped):
                probe.flush()

    def _is_eager(self) -> bool:
        lazy = self._flow._oneflow_internal.lazy_mode.is_enabled()
        return not lazy and self._probe.journal.folder is not None

    def _is_recording(self) -> bool:
        if not self._is_eager():
            return False
        self.take_rank()
        if self._probe.completed and not self._written:
            self.leave_unchecked("OneFlow's steps, since a torch optimizer stepped first.")
            return False
        return True

    def _begin(self, optimizer: Optimizer) -> None:
        self._probe.guard.off.add(Steps.name)  # a rank has one count of steps
        self.leave_unchecked("OneFlow's collectives, batches and checkpoints.")
        baseline = Step(0)
        self._checksums.baseline(baseline, self._lend(baseline, optimizer))
        self._probe.emit_late(baseline.event)
        if not self._is_on_host():
            thinned = {"every": DEVICE_STRIDE, "what": "measures", "reason": "time"}
            self._probe.emit_late("thinned", {"step": WHOLE_STEPS + 1, **thinned})

    def _enter(self, optimizer: Optimizer) -> None:
        """Add this optimizer to the open step, or open the next."""
        probe = self._probe
        if self._stepped and self.optimizers.number(optimizer) not in self._stepped:
            # If the step has been written, the next one's checksums show this update.
            self._open = probe.take_held_step() is not None
            self._step.event = copy.copy(self._step.event)
        else:
            probe.flush()
            self._step = Step(probe.completed + 1)
            self._stepped, self._open = [], True
        step = self._step
        parameters = self._lend(step, optimizer)
        self._add_settings(step, optimizer)
        if self._is_measured(step):
            self._checksums.gradients(step, parameters, self._detailed(step))
        if self._norms:
            # The norm lands on the ranks of the first parameter; the others cannot know it.
            known = all(norm is not None for norm in self._norms)
            norm = math.hypot(*numbers(self._norms)) if known else None
            step.fields.update(grad_norm=norm, clipped=True)

    def _lend(self, step: Step, optimizer: Optimizer) -> list[Any]:
        parameters, event = self._table.parameters(optimizer), self._table.event
        if event is not self._written.get("parameters"):
            self._written["parameters"] = event
            self._probe.emit_late("parameters", event)
        step.rows, step.optimizer_number = event["rows"], self.optimizers.number(optimizer)
        holders = (row.get("optimizer") for row in step.rows)
        step.held = [at for at, holder in enumerate(holders) if holder == step.optimizer_number]
        return parameters

    def _add_settings(self, step: Step, optimizer: Optimizer) -> None:
        number, groups = step.optimizer_number, optimizer.param_groups
        event = {"optimizer": number, "kind": optimizer.kind}
        settings = list(map(plain_settings, groups))
        if settings != self._written.get(number):
            self._written[number] = settings
            self._probe.emit_late("settings", {**event, "groups": settings})
        rates = [float(group["lr"]) if "lr" in group else None for group in groups]
        if not step.updates:
            step.fields["lr"], self._rates = rates[0], {}
        self._rates[str(number)] = rates
        step.fields["lrs"] = dict(self._rates) if step.updates or len(rates) > 1 else None

    def _add_totals(self, fields: dict[str, Any], optimizer: Optimizer) -> None:
        now, before = time.perf_counter(), self._ended_at
        held = parameters_of(optimizer) if self._cleared else []
        discarded = min((self._cleared.get(id(parameter), 0) for parameter in held), default=0)
        passes = self._passes[discarded:] or self._passes
        losses = [loss for own in passes for loss in own]
        fields.update(
            job_step=optimizer.count,
            seconds=before and round(now - before, 5),
            loss=sum(numbers(losses)) if losses else None,
            backwards=None if len(passes) == 1 else len(passes),
            restored=self._restored or None,
        )
        self._passes, self._cleared, self._restored, self._ended_at = [], {}, False, now

    def _is_on_host(self) -> bool:
        return not (self._table.event["device"] or "").startswith("cuda")

    def _is_measured(self, step: Step) -> bool:
        due = self._is_on_host() or step.number <= WHOLE_STEPS or not step.number % DEVICE_STRIDE
        return self._probe.instrument(Budget).measures(step) and due

    def _detailed(self, step: Step) -> bool:
        return self._probe.instrument(Budget).details(step)
