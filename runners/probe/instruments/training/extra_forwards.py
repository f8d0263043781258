"""Records the forward passes that update BatchNorm's statistics outside of training.

One layer's count of batches has a version, which the host knows without reading the tensor. After
a step in which that grew more than usual, the layer's calls are watched, to see why it next does.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from typing import Any, Callable, NamedTuple

from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...events import ExtraForwardsEvent
from ...models.calls import ModuleCalls, is_in_checkpoint
from ...models.naming import named_modules
from .modes import is_batch_norm

MAX_EVENTS, MAX_WATCHES = 16, 4
MIN_WATCHED = 64  # steps

_COUNT = "num_batches_tracked"


class _Counts(NamedTuple):
    """Of one step."""

    writes: int
    no_grad: int | None


class ExtraForwards(Instrument):
    name = "extra_forwards"

    def attach(self) -> None:
        self._calls = self.probe.instrument(ModuleCalls)
        self._until = 0  # the last step whose calls are watched
        self._is_hooked = False
        self.on_rank()

    def on_rank(self) -> None:
        self._stop_watching()
        self.probe.set_idle(self, False)
        self._layer: Callable[[], Any] = lambda: None
        self._names = "", ""
        self._momentum: float | None = None
        self._count = self._version = 0  # the id of the layer's count, and its version
        self._steady: int | None = None  # the writes of each of the last steps, if they are alike
        self._recent: deque[_Counts] = deque(maxlen=3)
        self._no_grad = self._events = self._watches = 0
        self._first_writes = 0  # up to the end of the first step

    def _stop_watching(self) -> None:
        if self._until:
            self._until = 0
            self._calls.unwatch(self)

    def _choose(self, step: Step) -> Any:
        """The first layer in train mode, of a model that this optimizer trains."""
        trained = {step.rows[at].model for at in step.held}
        for model, root in self.probe.instrument(TorchSteps).table.models().items():
            for prefix, module in named_modules(root) if model in trained else ():
                if is_batch_norm(module) and module.training and module.track_running_stats:
                    self._layer, self._names = weakref.ref(module), (model, prefix.rstrip("."))
                    self._momentum = module.momentum
                    self._hook()
                    return module
        return None

    def _hook(self) -> None:
        if not self._is_hooked:
            self._is_hooked = True
            self.probe.wrap(self, _base(), "reset_running_stats", before=self._resetting)

    def _resetting(self, module: Any) -> None:
        """The statistics are being estimated anew, as by `update_bn`."""
        if module is self._layer():
            self._recent.clear()
            self._count, self._steady = 0, None

    def after_update(self, step: Step) -> None:
        if step.updates:
            return
        layer = self._layer() if self._names[0] else self._choose(step)
        if layer is None or self._events >= MAX_EVENTS:
            self._stop_watching()
            self.probe.set_idle(self, True)
            return
        if (count := layer._buffers.get(_COUNT)) is None:
            return
        if id(count) != self._count:
            # A tensor that was made in inference mode has no version.
            self._count, self._version = (
                (0, 0) if count.is_inference() else (id(count), count._version)
            )
            self._first_writes = self._first_writes or self._version
            self._no_grad = 0
            return
        writes = count._version - self._version
        self._version += writes
        if writes != self._steady:
            self._see(step.number, _Counts(writes, self._no_grad if self._until else None))

    def _see(self, number: int, counts: _Counts) -> None:
        recent, self._no_grad = self._recent, 0
        if len(recent) == 3 and recent[2].writes > max(recent[1].writes, counts.writes):
            self._write_extra(number - 1, recent[2], recent[1])
        elif len(recent) > 1 and counts.writes > recent[-1].writes == recent[-2].writes > 0:
            self._watch(number)
        recent.append(counts)
        if 0 < self._until < number:
            self._stop_watching()
        is_steady = not self._until and recent.count(counts) == recent.maxlen
        self._steady = counts.writes if is_steady else None

    def _watch(self, number: int) -> None:
        """For long enough to see the next validation, if this was the first."""
        if not self._until and self._watches < MAX_WATCHES:
            self._watches += 1
            if self._calls.watch(self, self._called, _base()):
                self._until = 2 * number + MIN_WATCHED

    def _called(self, module: Any, args: Any) -> None:
        # Code that estimates the statistics on purpose sets a momentum of its own.
        if module is self._layer() and module.training and module.momentum == self._momentum:
            self._no_grad += not (sys.modules["torch"].is_grad_enabled() or is_in_checkpoint())

    def _write_extra(self, number: int, counts: _Counts, usual: _Counts) -> None:
        if usual.writes:  # or the layer had been in eval mode
            is_watched = counts.no_grad is not None and usual.no_grad is not None
            no_grad = max(0, (counts.no_grad or 0) - (usual.no_grad or 0)) if is_watched else None
            self._write(number, counts.writes - usual.writes, no_grad)

    def _write(self, number: int, writes: int, no_grad: int | None) -> None:
        (model, layer), self._events = self._names, self._events + 1
        event = ExtraForwardsEvent(step=number, model=model, layer=layer, writes=writes)
        event.no_grad = no_grad
        event.at_start = max(0, self._first_writes - min(one.writes for one in self._recent))
        self.probe.emit_late(event)

    def on_exit(self) -> None:
        """The last validation has no step after it."""
        if self._until and self._recent and self._no_grad > (self._recent[-1].no_grad or 0):
            self._write(self.probe.completed + 1, self._no_grad, self._no_grad)


def _base() -> type:
    base: type = sys.modules["torch"].nn.modules.batchnorm._BatchNorm
    return base
