"""Records what is in force at the first update after a checkpoint was loaded."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from ...checksums.dispatch import measure_any
from ...core import Instrument, Step
from ...device.readback import then
from ...events import ResumedEvent
from ...log import pack


class Resuming(Instrument):
    name = "resuming"

    def attach(self) -> None:
        self._has_loaded = False  # a checkpoint has been loaded since the last update
        self._filled: set[int] = set()  # ids of a parameter of each module that took a whole state
        self._restored = False
        self._schedulers: deque[weakref.ref[Any]] = deque(maxlen=32)
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        self.probe.wrap(self, torch.nn.Module, "load_state_dict", after=self._state_loaded)
        scheduler = torch.optim.lr_scheduler.LRScheduler
        self.probe.wrap(self, scheduler, "__init__", after=self._scheduler_made)

    def on_loaded(self, path: str) -> None:
        self._has_loaded = True

    def _scheduler_made(self, _: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        self._schedulers.append(weakref.ref(scheduler))

    def _state_loaded(self, result: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        self._restored = True
        if self._has_loaded and not result.missing_keys:
            self._filled.add(id(next(module.parameters(), None)))

    def after_update(self, step: Step) -> None:
        if self._restored:
            step.event.restored, self._restored = True, False

    def before_update(self, step: Step) -> None:
        if not self._has_loaded:
            return
        filled, self._filled, self._has_loaded = self._filled, set(), False
        schedulers: list[Any] = [reference() for reference in self._schedulers]
        own = [s for s in schedulers if getattr(s, "optimizer", None) is step.optimizer]
        rate, initial = map(step.optimizer.param_groups[0].get, ("lr", "initial_lr"))
        measures = measure_any(step.parameters)
        event = ResumedEvent(
            step=max(step.number, 1),
            optimizer=step.optimizer_number,
            digests=then(lambda measures: pack(measures.digests), measures),
            states=sum(map(bool, step.optimizer.state.values())),
            lr=rate if isinstance(rate, float) else None,
            initial_lr=initial if isinstance(initial, float) else None,
            schedulers=[s.last_epoch for s in own if isinstance(s.last_epoch, int)],
            filled=self._restored,
            elsewhere=bool(filled - set(map(id, step.parameters))),
        )
        self.probe.emit_late(event)

    on_baseline = before_update
