"""Records the steps of a loop that updates its weights by hand, which no hook shows.

After each backward pass it reads what an update would destroy. If the weights have changed by the
time anything asks for the count of steps, at the latest at the next pass, that was a step.
"""

from __future__ import annotations

import sys
import threading
from typing import Any

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...device.cuda import capturing
from ...device.tensors import GradientVersions, gradient_versions, in_backward
from ...events import WarningEvent
from ...models.optimizers import parameters_of
from ...models.registry import ModuleRegistry
from .manual_optimizers import ManualOptimizer, ManualOptimizers
from .weight_changes import WeightChanges

# A script that has an optimizer may also perturb its weights and clear its gradients between the
# passes of one step, as SAM does. After this many such rounds, the optimizer is not in use.
ROUNDS_WITHOUT_OPTIMIZER = 8
MAX_READS = 64  # of the gradients, between two updates


class ManualUpdates(Instrument):
    name = "by_hand"

    def attach(self) -> None:
        self._steps = self.probe.instrument(TorchSteps)
        self._is_hooked = self._is_busy = False
        self.on_fork()

    def on_fork(self) -> None:
        self.probe.set_idle(self, False)
        self._has_optimizer = False  # one has stepped, so no update is looked for any more
        self._optimizers = ManualOptimizers(self.probe.instrument(ModuleRegistry), self._freed)
        self._optimizer: ManualOptimizer | None = None  # whose weights are watched for a change
        self._changes = WeightChanges()
        self._thread = 0
        self._roots: list[Any] = []  # of the pass in progress
        self._before: GradientVersions | None = None
        self._baseline: Step | None = None
        self._gradients: Step | None = None
        self._passes = self._usual = 0  # since the last update, and before it
        self._seen = self._unexplained = self._unrecorded = 0
        self._is_waiting = False  # for an optimizer that has been made to step

    def _hook_next_step(self) -> None:
        """Calls that belong to the next step. A job that has an optimizer is spared their cost."""
        torch, wrap, self._is_hooked = sys.modules["torch"], self.probe.wrap, True
        wrap(
            self,
            torch.utils.data.dataloader._BaseDataLoaderIter,
            "__next__",
            self._next_step_begins,
        )
        if hasattr(ddp := torch.nn.parallel.DistributedDataParallel, "_pre_forward"):
            wrap(self, ddp, "_pre_forward", self._next_step_begins)
        wrap(self, torch.nn.Module, "load_state_dict", self._next_step_begins, self._replaced)

    def _next_step_begins(self, *args: Any, **kwargs: Any) -> None:
        self.catch_up()

    def _replaced(self, _: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if self._optimizer is not None:
            held = set(map(id, self._optimizer.parameters()))
            if not held.isdisjoint(map(id, module.parameters())):
                self._stop_watching()

    def _freed(self) -> None:
        """A module or a tensor is being freed, in any thread and perhaps as Python ends."""
        if (optimizer := self._optimizer) is not None and not optimizer.is_whole():
            if not (self._is_busy or sys.is_finalizing()):
                self.probe.guard.run(self.name, self._check_before_free, optimizer)
            self._stop_watching()

    def _check_before_free(self, optimizer: ManualOptimizer) -> None:
        if self._steps.optimizers.know(optimizer).stepped:  # or its names are gone
            optimizer.is_ending = True
            self.catch_up()
        self._unexplained += self._optimizer is not None and optimizer.is_bare

    def _stop_watching(self) -> None:
        optimizer, self._optimizer = self._optimizer, None
        self._baseline = self._gradients = None
        if optimizer is not None:
            optimizer.let_go()

    def before_step(self, optimizer: Any) -> None:
        if not self._has_optimizer and not isinstance(optimizer, ManualOptimizer):
            self._retire(self._optimizers.known)
            self._stop_watching()
            self.on_fork()
            self._has_optimizer = True
            self.probe.set_idle(self, True)

    def _is_looking(self) -> bool:
        if self._has_optimizer or TorchSteps.name in self.probe.guard.off:
            return False
        self._seen += 1
        live = self._steps.optimizers.live()
        self._is_waiting = self._unrecorded < ROUNDS_WITHOUT_OPTIMIZER and not all(
            isinstance(one, ManualOptimizer) for one in live
        )
        # An ordinary job's optimizer steps after the first pass, so that one is left alone.
        return not (self._is_waiting and self._seen == 1) and self.probe.log.may_train()

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        self._before = None
        if self._is_looking():
            self._before = gradient_versions(self._optimizers.candidates())
            self._roots = [] if self._is_waiting else self._optimizers.bare_leaves(roots)

    def after_backward(self) -> None:
        before, self._before, leaves, self._roots = self._before, None, self._roots, []
        if before is not None:
            written = gradient_versions(self._optimizers.candidates()).items() - before.items()
            self._watch({key for key, _ in written}, [one() for one in leaves], None)

    def after_grad(self, roots: list[Any], seeded: bool, gradients: list[tuple[Any, Any]]) -> None:
        if self._is_looking() and not self._is_waiting:
            given = {id(tensor): gradient for tensor, gradient in gradients if gradient is not None}
            leaves = [one() for one in self._optimizers.bare_leaves(roots)]
            self._watch(set(given), leaves, given)

    def on_unseen_pass(self) -> None:
        self._unexplained += not self._has_optimizer

    def _watch(self, reached: set[int], leaves: list[Any], given: dict[int, Any] | None) -> None:
        leaves = [
            leaf
            for leaf in leaves
            if leaf is not None and (id(leaf) in reached if given else leaf.grad is not None)
        ]
        optimizer = self._optimizers.find(reached, leaves, self._optimizer)
        if optimizer is None:
            self._unexplained += not self._is_waiting
            return
        self._passes += 1
        if optimizer is not self._optimizer:
            self._stop_watching()
        self._optimizer, self._thread, self._gradients = optimizer, threading.get_ident(), None
        parameters = parameters_of(optimizer)
        gradients = given or {id(p): p.grad for p in parameters if p.grad is not None}
        self._changes.watch(optimizer, gradients, is_kept=given is None)
        if self._is_waiting:
            return
        if not self._is_hooked:
            self._hook_next_step()
        optimizer.keep()
        if not self._steps.optimizers.know(optimizer).stepped and self._baseline is None:
            if self._optimizers.is_unrelated(optimizer) and self.probe.completed:
                self._steps.table.retire()
            self._baseline = self._steps.read_ahead(optimizer)
        if self._passes <= MAX_READS or self._passes == self._usual:
            read = self._gradients = self._steps.read_ahead(optimizer, gradients)
            # Without DDP the script may yet average its gradients, and apply others.
            if self.probe.log.world_size > 1 and any(read.rows[at].ddp is None for at in read.held):
                read.event.gradients = read.event.gradients_digest = None
                read.event.gradient_sketches = None

    def catch_up(self) -> None:
        optimizer = self._optimizer
        if self._has_optimizer:
            self.probe.sleep(self.catch_up, self._next_step_begins)
        if optimizer is None or self._is_busy or threading.get_ident() != self._thread:
            return
        if not (in_backward() or capturing() or self.probe.device_is_stuck):
            self._is_busy = True
            try:
                self._look_for_update(optimizer)
            finally:
                self._is_busy = False

    def _look_for_update(self, optimizer: ManualOptimizer) -> None:
        if self._changes.were_made(optimizer):
            self._usual, self._passes = self._passes, 0
            if self._is_waiting:
                self._unrecorded += self._changes.are_gradients_cleared(optimizer)
                if self._unrecorded == ROUNDS_WITHOUT_OPTIMIZER:
                    self._unrecorded += 1  # that of the pass that was left alone
                    self._retire(self._steps.optimizers.live())
            else:
                read = self._baseline, self._gradients
                self.probe.guard.run(TorchSteps.name, self._steps.record_past, optimizer, *read)
            self._stop_watching()
        elif self._baseline is not None and self._changes.are_unknown:
            self._baseline = None

    def _retire(self, optimizers: list[Any]) -> None:
        for optimizer in optimizers:
            self._steps.optimizers.know(optimizer).retired = True

    def after_update(self, step: Step) -> None:
        if not self._has_optimizer and (missed := self._unrecorded + self._changes.missed):
            step.event.job_step = step.number + missed
            if step.number == 1:
                self.probe.emit(WarningEvent(message="the first updates, which were made by hand."))

    def on_exit(self) -> None:
        if self._unexplained > 1 and not self.probe.completed and self.probe.log.may_train():
            unseen = (
                "any update that follows this job's backward passes, since no optimizer stepped "
                "and no weight was seen to change. Mark it with tracker.watch."
            )
            self.probe.emit(WarningEvent(message=unseen))
