"""Records the weights of models that are in use and not trained, and when they are refreshed."""

from __future__ import annotations

import sys
import threading
from functools import partial
from typing import Any

from ...backends.step_machine import callers
from ...backends.torch_steps import TorchSteps
from ...core import Instrument, Step
from ...device.tensors import tensors_in
from ...models.registry import ModuleRegistry
from ...process_log import has_ranks
from .call_watch import CallWatch, is_plain_call, is_watchable, watch_method
from .discovery import Copy, Trained, address, find_copies
from .readings import FULL_USES, Readings

MAX_COPIES = 16  # at a time
MAX_NUMBERS = 256  # in all
MAX_PATIENCE = 1024
# Methods of a copy that write through `.data`, which leaves no other trace.
_LOADERS = dict.fromkeys(("load_weights", "update_weights", "set_weights"), "load")
_LOADERS["update_parameters"] = "write"  # of torch's AveragedModel


class Copies(Instrument):
    """Where there are steps, a copy is looked at once in each. Elsewhere, at each of its calls."""

    name = "copies"
    served = 0  # uses in a process that does not train, which are all the progress that it makes

    def attach(self) -> None:
        self._registry = self.probe.instrument(ModuleRegistry)
        self._watch = CallWatch(self, self._called)
        self._sees_receives = False
        self._layers: tuple[type, ...] = ()
        self.on_fork()
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        nn = torch.nn
        self._layers = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd, nn.RNNBase)
        self.probe.wrap(self, nn.Module, "load_state_dict", after=self._state_loaded)
        self._arm()

    def on_fork(self) -> None:
        self._busy = threading.Lock()  # never waited for
        self._trains = False  # a backward pass has run here
        self._trained = Trained()
        self._rows: Any = None  # the table at the last search
        self._loaded = self._reloaded = 0  # the id of a module
        self._patience = self._passed_over = 0
        self.on_run()
        self._arm()

    def on_run(self) -> None:
        self._all: list[Readings] = []
        self._gone: list[Readings] = []  # their modules have been freed
        self._by_module: dict[int, Readings] = {}
        self._numbers: dict[Readings, int] = {}  # of those that the log describes
        self._watch.known = -1

    def on_rank(self) -> None:
        for readings in self._numbers:
            readings.last = None  # the new log must have its values
        self._numbers = {}

    def before_backward(self) -> None:
        if not self._trains:
            self._trains = True
            self._arm()
        self.probe.sleep(self.before_backward)

    def on_baseline(self, step: Step) -> None:
        self._trains = True
        self._search(step)
        for readings in self._all:
            if not readings.uses and all(one.is_cpu for one in readings.copy.parameters()):
                readings.read(1)

    def after_update(self, step: Step) -> None:
        if self._watch.known != self._registry.registrations or step.rows is not self._rows:
            if step.rows is not self._rows or self._may_search():
                self._search(step)
        elif self._patience:
            self._patience = self._passed_over = 0
        for readings in self._all:
            if readings.used_at != step.number:
                readings.glance(step.number)
            self._watch.due.update(readings.copy.entries)

    def _may_search(self) -> bool:
        """Some jobs make modules at every step, as by slicing a `Sequential`."""
        self._passed_over += 1
        return self._passed_over > self._patience

    def _search(self, step: Step | None = None) -> None:
        registry = self._registry
        modules, self._watch.known = registry.modules(), registry.registrations
        if step is not None:
            self._trained.see(step, modules)
            self._rows = step.rows
        self._gone += [one for one in self._all if one.copy.root() is None and one.description]
        del self._gone[:-MAX_COPIES]
        known = {id(one.copy.root()): one for one in self._all}
        found = [one for one in self._all if one.copy.engine and one.copy.root() is not None]
        models = registry.watched if self._rows is not None else set()
        is_fruitful = False
        for copy in find_copies(modules, models, self._trained):
            if (readings := known.get(id(copy.root()))) is None or not _are_alike(readings, copy):
                readings, is_fruitful = Readings(copy), True
                self._watch_loaders(copy.root())
            elif readings.copy.members != copy.members:
                readings.follow(copy)
            found.append(readings)
        self._all = sorted(found, key=lambda one: not one.uses)[:MAX_COPIES]
        self._patience = 0 if is_fruitful else min(2 * self._patience + 1, MAX_PATIENCE)
        self._passed_over = 0
        self._arm()

    def _arm(self) -> None:
        """Watch the ways into each copy, and at first also its layers, to learn which it uses."""
        watched: dict[int, type] = {}
        due: set[int] = set()
        for readings in self._all:
            watched.update(readings.copy.entries)
            if not self._trains or readings.used_at != self.probe.completed + 1:
                due.update(readings.copy.entries)
            if 0 < readings.uses < FULL_USES:
                layers = {key: kind for key, (kind, _) in list(readings.unused.items())}
                watched.update(layers)
                due.update(layers)
        self._by_module = {key: one for one in self._all for key in one.copy.members}
        self._watch.due = due
        self._watch.set_classes([*watched.values(), *(() if self._trains else self._layers)])

    def _called(self, module: Any) -> None:
        if not self._busy.acquire(blocking=False):
            return
        try:
            readings = self._by_module.get(id(module))
            if readings is None or readings.copy.root() is None:
                if not self._may_be_new(module):
                    return
                self._search()
                if (readings := self._by_module.get(id(module))) is None:
                    return
                if not readings.copy.has_run and is_watchable(module):
                    readings.copy.entries[id(module)] = type(module)
                    self._watch.due.add(id(module))
            if id(module) in self._watch.due:
                self._see_call(readings, module)
        finally:
            self._busy.release()

    def _may_be_new(self, module: Any) -> bool:
        if self._trains:
            is_trained = self._rows is None or id(module) in self._registry.watched
            return not is_trained and is_plain_call() and self._may_search()
        torch = sys.modules["torch"]
        learns = any(one is not None and one.requires_grad for one in module._parameters.values())
        if learns and module.training and torch.is_grad_enabled() and not self._reloaded:
            return False
        is_loader = torch.utils.data.get_worker_info() is not None
        if is_loader or not (is_plain_call() and self._may_search()):
            return False
        return not any("pipelining" in code.co_filename for code in callers())  # a frozen stage

    def _see_call(self, readings: Readings, module: Any) -> None:
        copy, key = readings.copy, id(module)
        readings.unused.pop(key, None)
        if key not in copy.entries:
            self._watch.due.discard(key)
            if not readings.unused:
                self._arm()
        elif self._trains and readings.used_at == self.probe.completed + 1:
            self._watch.due.discard(key)
        elif copy.has_run or is_plain_call():
            if is_first := not copy.has_run:
                copy.narrow_entries(module)
            readings = self._use(readings)
            if is_first or readings.uses in (1, FULL_USES):
                self._arm()
            elif self._trains:
                self._watch.due.discard(key)

    def _use(self, readings: Readings) -> Readings:
        if readings.description is None:
            readings = self._introduce(readings)
        is_wanted = readings in self._numbers or self._is_wanted(readings)
        step = self.probe.completed + 1 if self._trains else 0
        self.served += not self._trains
        readings.use(step, may_read=is_wanted or readings.uses == 0)
        if readings.events and (is_wanted or readings.refreshed):
            self._write(readings)
        return readings

    def _introduce(self, readings: Readings) -> Readings:
        """A new model that the same line calls as one that is gone has taken its place."""
        description = readings.describe()
        for earlier in self._gone:
            known = earlier.description
            if known and (known.stack, known.rows) == (description.stack, description.rows):
                self._gone.remove(earlier)
                earlier.follow(readings.copy)
                earlier.how = "replaced"
                self._all = [earlier if one is readings else one for one in self._all]
                self._arm()
                return earlier
        readings.description = description
        if not self._trains and self.probe.log.world_size > 1:
            self._wrap_receives()
        return readings

    def _is_wanted(self, readings: Readings) -> bool:
        """A process that is about to train, or that runs alone, has nothing to follow."""
        if self._trains:
            return self._rows is not None
        if readings.copy.engine:
            return True
        if (
            readings.uses & (readings.uses - 1)
            or self.probe.instrument(TorchSteps).optimizers.live()
        ):
            return False
        log = self.probe.log
        return log.world_size > 1 or (log.rank is None and has_ranks(log.folder))

    def _write(self, readings: Readings) -> None:
        events, readings.events = readings.events, []
        if readings not in self._numbers:
            if len(self._numbers) >= MAX_NUMBERS or readings.description is None:
                return
            readings.description.number = self._numbers[readings] = len(self._numbers)
            self.probe.emit_late(readings.description)
        for event in events:
            event.number = self._numbers[readings]
            self.probe.emit_late(event)

    def _state_loaded(self, result: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if self._loaded == id(module):
            self._reloaded = id(module)
        self._loaded = id(module)
        self.refreshed(module, "partial_load" if result.missing_keys else "load")

    def _watch_loaders(self, model: Any) -> None:
        for name, how in _LOADERS.items():
            watch_method(
                type(model), name, self.probe.listener(self, partial(self.refreshed, how=how))
            )

    def _wrap_receives(self) -> None:
        """A receive into a parameter moves no version counter."""
        if not self._sees_receives:
            self._sees_receives, group = True, sys.modules["torch"].distributed.ProcessGroup
            for name in ("recv", "broadcast"):
                self.probe.wrap_method(self, group, name, self._receiving, lambda *_: None)

    def _receiving(self, group: Any, args: Any, kwargs: Any) -> None:
        if not self._trains:
            addresses = set(map(address, tensors_in(args[:1]))) - {0}
            for readings in self._all:
                if not addresses.isdisjoint(readings.addresses):
                    readings.how = "received"

    def refreshed(self, module: Any, how: str = "load") -> None:
        """Weights have been loaded into it, whether or not that changed any."""
        readings = self._by_module.get(id(module))
        if readings is not None and (readings.uses or readings.events):
            readings.how = how

    def engine_runs(self, model: Any, engine: str, adapters: int) -> None:
        """For an adapter: the engine's weights are in place, and it is about to use them."""
        readings = self._by_module.get(id(model))
        if readings is None or readings.copy.root() is not model:
            if not (copy := Copy(model, self._trained, engine=engine)).rows:
                return
            readings = Readings(copy)
            self._all = [readings, *self._all]
            self._watch_loaders(model)
            self._arm()
        readings.adapters = adapters
        if not (self._trains and readings.used_at == self.probe.completed + 1):
            self._use(readings)


def _are_alike(readings: Readings, copy: Copy) -> bool:
    """A copy that the script casts between its uses is still the same."""
    return [row[:2] for row in readings.copy.rows] == [row[:2] for row in copy.rows]
