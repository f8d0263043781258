"""Records what is in force at a save, and at each optimizer's first update after a load."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, NamedTuple

from ...backends.torch_steps import TorchSteps
from ...checksums.definition import Measures
from ...checksums.dispatch import measure_any
from ...core import Instrument, Step
from ...device.readback import then
from ...events import EpochEvent, ResumedEvent, RewrittenEvent, TrainingStateEvent
from ...log import pack
from ...models.optimizers import innermost
from ...models.registry import ModuleRegistry
from ..timing.phases import Phases
from ..training.samplers import batch_count, describe_order
from .buffers import BufferReadings, describe_buffers
from .optimizer_state import describe_live


class _Stepped(NamedTuple):
    """An optimizer that has stepped."""

    reference: weakref.ref[Any]
    rows: int  # how many the table had
    names: dict[int, str]  # by the id of a parameter
    models: set[str]


class Resuming(Instrument):
    name = "resuming"

    def attach(self) -> None:
        self._has_loaded = False  # a checkpoint has been loaded since the last update
        self._filled: set[int] = set()  # ids of a parameter of each module that took a whole state
        self._restored = False
        self._took_state: set[int] = set()  # ids of optimizers, each until its next update
        self._schedulers: deque[weakref.ref[Any]] = deque(maxlen=32)
        self._buffers = BufferReadings()
        self._awaits_batch = False  # the first since a module took a state
        self._iterator = 0  # the id of the last that gave a batch
        self._length: int | None = None  # its batches
        self._order: EpochEvent | None = None  # what its sampler declares, once there is a load
        self._epoch_length: int | None = None  # as of the last update
        self.on_rank()
        self.probe.when_imported(self, "torch", self._hook)

    def on_rank(self) -> None:
        # All by the number of an optimizer.
        self._stepped: dict[int, _Stepped] = {}
        self._awaited: set[int] = set()  # those that resume, and have yet to update
        self._resuming = 1  # how many those were
        self._resumed: dict[int, tuple[int, Any]] = {}  # a step, and the weights after it
        self._last_saved: tuple[int, bool] | None = None

    def _hook(self, torch: Any) -> None:
        self._iterable = torch.utils.data.IterableDataset
        self.probe.wrap(self, torch.nn.Module, "load_state_dict", after=self._state_loaded)
        self.probe.wrap(self, torch.optim.Optimizer, "load_state_dict", after=self._state_taken)
        scheduler = torch.optim.lr_scheduler.LRScheduler
        self.probe.wrap(self, scheduler, "__init__", after=self._scheduler_made)

    def on_loaded(self, path: str) -> None:
        self._has_loaded = True
        self.probe.wake(self.before_update)

    def _scheduler_made(self, _: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        self._schedulers.append(weakref.ref(scheduler))

    def _state_loaded(self, result: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        self._restored = True
        if self._has_loaded:
            self._buffers.read(module.modules())
            self._awaits_batch = True
            self.probe.wake(self.before_backward)
            if not result.missing_keys:
                self._filled.add(id(next(module.parameters(), None)))

    def _state_taken(self, _: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._took_state.add(id(optimizer))

    def on_batch(self, batch: Any, iterator: Any) -> None:
        if id(iterator) != self._iterator or iterator._num_yielded == 1:
            self._iterator, self._length, self._order = id(iterator), batch_count(iterator), None
        if self._has_loaded and self._order is None:
            self._order = EpochEvent.__new__(EpochEvent)
            self._order.iterable = isinstance(iterator._dataset, self._iterable)
            describe_order(iterator, self._order)
        if self._awaits_batch:
            self._awaits_batch = False
            self._buffers.read(self.probe.instrument(ModuleRegistry).modules())

    def before_backward(self) -> None:
        self.probe.sleep(self.before_backward)
        self._awaits_batch = False

    def before_update(self, step: Step) -> None:
        self.probe.sleep(self.before_update)  # first, since another thread may be loading
        number = step.optimizer_number
        if self._resumed.get(number, (0, None))[1] is not None:
            self._record_rewritten(step, *self._resumed.pop(number))
        if self._has_loaded:
            self._has_loaded = self._awaits_batch = False
            steps = self.probe.instrument(TorchSteps)
            in_use = steps.optimizers.in_use(step.optimizer)
            numbers = {steps.optimizers.number(one): one for one in in_use}
            self._awaited = {n for n, one in numbers.items() if not self._is_continued(n, one)}
            self._resuming = len(self._awaited) or 1
            self._record_resume(step, is_later=False)
            self._filled, self._buffers = set(), BufferReadings()
        elif number in self._awaited:
            self._record_resume(step, is_later=True)
        if self._resumed or self._awaited:
            self.probe.wake(self.before_update)

    on_baseline = before_update

    def after_update(self, step: Step) -> None:
        if self._restored:
            step.event.restored, self._restored = True, False
        number, self._epoch_length = step.optimizer_number, self._length
        if (known := self._stepped.get(number)) is None or known.rows != len(step.rows):
            alive = {n: one for n, one in self._stepped.items() if one.reference() is not None}
            self._stepped = {**alive, number: _stepped(step)}
        if self._took_state:
            self._took_state -= {id(step.optimizer), id(innermost(step.optimizer))}
        if number in self._resumed:
            self._resumed[number] = self._resumed[number][0], _measure_held(step)

    def _is_continued(self, number: int, optimizer: Any) -> bool:
        own = id(optimizer), id(innermost(optimizer))
        return number in self._stepped and self._took_state.isdisjoint(own)

    def _record_resume(self, step: Step, is_later: bool) -> None:
        schedulers: list[Any] = [reference() for reference in self._schedulers]
        own = [s for s in schedulers if getattr(s, "optimizer", None) is step.optimizer]
        rate, initial = map(step.optimizer.param_groups[0].get, ("lr", "initial_lr"))
        event = ResumedEvent(
            step=max(step.number, 1),
            optimizer=step.optimizer_number,
            digests=then(lambda measures: pack(measures.digests), measure_any(step.parameters)),
            states=sum(map(bool, step.optimizer.state.values())),
            lr=rate if isinstance(rate, float) else None,
            initial_lr=initial if isinstance(initial, float) else None,
            schedulers=[s.last_epoch for s in own if isinstance(s.last_epoch, int)],
            filled=self._restored,
            elsewhere=bool(self._filled - set(map(id, step.parameters))),
            continued=step.optimizer_number not in self._awaited,
            optimizers=self._resuming,
            later=is_later,
        )
        if not event.continued:
            self._awaited.remove(event.optimizer)
            self._resumed[event.optimizer] = event.step, None
            event.state = describe_live(step.optimizer, _stepped(step).names)
            if (order := self._order) is not None:
                event.epoch_length, event.iterable = order.batches, order.iterable
                event.shuffled, event.repeats = order.shuffle, order.repeats
            if not is_later:
                models = _models_of(step, {event.optimizer, *self._awaited})
                event.buffers = self._buffers.of(self._roots(models))
        self.probe.emit_late(event)

    def _record_rewritten(self, step: Step, resumed_at: int, before: Any) -> None:
        """Clamping, or `max_norm`, changes weights before every update, and so the first too."""
        names = [step.rows[position].name for position in step.held]

        def changed(old: Measures, new: Measures) -> list[str]:
            return [name for name, a, b in zip(names, old.digests, new.digests) if a != b]

        event = RewrittenEvent(step=resumed_at, optimizer=step.optimizer_number)
        event.parameters = then(changed, before, _measure_held(step))
        self.probe.emit_late(event)

    def _roots(self, names: set[str]) -> list[Any]:
        models = self.probe.instrument(TorchSteps).table.models()
        return [root for name, root in models.items() if name in names]

    def record_training_state(self, apart: bool) -> None:
        """An optimizer's state is being saved. A file may hold less, or another layout of it."""
        live = [(o, one) for one in self._stepped.values() if (o := one.reference()) is not None]
        if not live or self._last_saved == (self.probe.completed, apart):
            return
        self._last_saved = self.probe.completed, apart
        described = [describe_live(optimizer, one.names) for optimizer, one in live]
        event = TrainingStateEvent(
            step=self.probe.completed,
            optimizers=then(lambda *optimizers: list(optimizers), *described),
            buffers=describe_buffers(self._roots({n for _, one in live for n in one.models})),
            apart=apart,
            epoch_length=self._epoch_length,
            exhausted=self.probe.instrument(Phases).exhausted,
        )
        self.probe.emit_late(event)


def _stepped(step: Step) -> _Stepped:
    named = (at for at in step.held if step.rows[at].module or step.rows[at].master)
    names = {id(step.parameters[at]): step.rows[at].name for at in named}
    models = _models_of(step, {step.optimizer_number})
    return _Stepped(weakref.ref(step.optimizer), len(step.rows), names, models)


def _models_of(step: Step, optimizers: set[int]) -> set[str]:
    held = [row for row in step.rows if row.optimizer in optimizers]
    mastered = {row.name for row in held if row.master}
    return {row.model for row in (*held, *(row for row in step.rows if row.name in mastered))}


def _measure_held(step: Step) -> Any:
    return measure_any([step.parameters[position] for position in step.held])
