"""Records digests of the models' buffers, and the signs that the script makes them equal."""

from __future__ import annotations

import copy
import math
import sys
import weakref
from array import array
from collections import Counter
from typing import Any

from ...backends.torch_steps import TorchSteps
from ...checksums.dispatch import Replay
from ...core import Instrument, Step
from ...device.readback import then
from ...device.tensors import local
from ...events import BufferRow
from ...log import pack
from ...models.buffer_table import BufferSlot, has_own_statistics, slots_of, with_weightless
from ...models.registry import ModuleRegistry
from ..budget.thinning import Budget
from ..collectives.calls import Calls
from .readings import SAMPLED_STEPS, last_full_reading, short_digests, within

SAMPLE_BUFFERS, SAMPLE_VALUES = 8, 1 << 18


class Buffers(Instrument):
    name = "buffers"

    def attach(self) -> None:
        probe = self.probe
        self._budget = probe.instrument(Budget)
        # By id. The registry does not know a module that has nothing but buffers.
        self._owners: dict[int, weakref.ref[Any]] = {}
        self.on_rank()
        probe.when_imported(self, "torch", self._hook)
        probe.when_imported(self, "torch.distributed.fsdp._fully_shard._fsdp_state", self._fsdp)

    def _hook(self, torch: Any) -> None:
        listen = self.probe.listener(self, self._registered)
        torch.nn.modules.module.register_module_buffer_registration_hook(listen)
        if hasattr(ddp := torch.nn.parallel.DistributedDataParallel, "_pre_forward"):
            self.probe.wrap(self, ddp, "_pre_forward", before=self._before_forward)

    def _fsdp(self, module: Any) -> None:
        self.probe.wrap(self, module.FSDPState, "_root_pre_forward", before=self._before_forward)

    def on_rank(self) -> None:
        self.probe.set_idle(self, self.probe.log.world_size < 2)
        self.probe.instrument(Calls).on_made_equal = None
        self._slots: list[BufferSlot] = []
        self._sample: list[BufferSlot] = []
        self._rows: list[BufferRow] = []
        self._listed_for: Any = None  # the parameters' rows; None once there is a new buffer
        self._read_at = -1
        self._latest: array[int] | None = None  # the sample's digests
        self._changes = False  # whether those have ever changed
        self._is_wrapped = False  # by DDP or FSDP, which show where a forward pass begins
        self._is_between_steps = False
        self._prior: Any = None
        self._replay = Replay()
        self._sizes: dict[int, list[int]] = {}  # the positions that have each number of values
        self._reduced: set[int] = set()

    def _registered(self, module: Any, name: str, tensor: Any) -> None:
        if tensor is None or module._buffers.get(name) is not None or has_own_statistics(module):
            return
        key, owners, self._listed_for = id(module), self._owners, None
        if key not in owners:
            owners[key] = weakref.ref(module, lambda _: owners.pop(key, None))

    def on_batch(self, batch: Any, iterator: Any) -> None:
        if not self._is_wrapped:
            self._read_prior()

    def _before_forward(self, *args: Any, **kwargs: Any) -> None:
        self._is_wrapped = True
        if self._is_between_steps and sys.modules["torch"].is_grad_enabled():
            self._read_prior()

    def _read_prior(self) -> None:
        """A script that averages them after its update has them equal only now."""
        if self._is_between_steps and self._changes:
            self._prior = then(
                pack, short_digests([slot.tensor() for slot in self._sample], self._replay)
            )
        self._is_between_steps = False

    def _made_equal(self, tensor: Any) -> None:
        for position in self._sizes.get(tensor.numel(), ()):
            own, given = local(self._slots[position].tensor()), local(tensor)
            if own is not None and given is not None and _address(own) == _address(given):
                self._reduced.add(position)

    def after_update(self, step: Step) -> None:
        if step.updates:
            return
        due, event = last_full_reading(step.number), step.event
        is_due, self._read_at = self._read_at != due, due
        prior, self._prior, self._is_between_steps = self._prior, None, False
        if is_due and self._describe(step):
            event.buffer_rows, prior = self._rows, None
        if not self._slots:
            stride = due - last_full_reading(due - 1)  # the next is as long, or longer
            self.probe.sleep(
                self.on_batch, self._before_forward, self.after_update, until=due + stride
            )
            return
        if not (is_due or self._changes or step.number <= SAMPLED_STEPS):
            return
        if self._reduced:
            event.reduced_buffers, self._reduced = sorted(self._reduced), set()
        if self._budget.measures(step) and (slots := self._slots if is_due else self._sample):
            with self._budget.timing():
                digests = short_digests([slot.tensor() for slot in slots], self._replay)
            is_sample = len(slots) == len(self._sample)
            places = None if is_sample else [n for n, row in enumerate(self._rows) if row.sampled]
            event.buffer_digests = then(self._take, digests, places)
            event.prior_buffer_digests, self._is_between_steps = prior, bool(self._sample)

    def _take(self, digests: array[int], places: list[int] | None) -> str:
        sample = digests if places is None else array("I", map(digests.__getitem__, places))
        self._changes |= self._latest not in (None, sample)
        self._latest = sample
        return pack(digests)

    def _describe(self, step: Step) -> bool:
        """Returns whether the rows have changed."""
        if self._listed_for is not step.rows:
            self._list(step)
        rows = [_row(slot) for slot in self._slots]
        sample = _sample(rows)
        for position in sample:
            rows[position].sampled = True
        self._sample = [self._slots[position] for position in sample]
        if rows == self._rows:
            return False
        if [row.name for row in rows] != [row.name for row in self._rows]:
            self._reduced = set()
        self._rows, self._sizes = rows, {}
        for position, row in enumerate(rows):
            self._sizes.setdefault(math.prod(row.shape), []).append(position)
        listen = self.probe.hook(self, self._made_equal) if rows else None
        self.probe.instrument(Calls).on_made_equal = listen
        return True

    def _list(self, step: Step) -> None:
        probe, named = self.probe, {row.model for row in step.rows}
        owners = [one for held in list(self._owners.values()) if (one := held()) is not None]
        models = probe.instrument(TorchSteps).table.models()
        models = {name: model for name, model in models.items() if name in named}
        models = with_weightless(models, [*probe.instrument(ModuleRegistry).modules(), *owners])
        self._slots = [slot for name, model in models.items() for slot in slots_of(name, model)]
        self._listed_for = step.rows


def _row(slot: BufferSlot) -> BufferRow:
    row, values = copy.copy(slot.row), local(slot.tensor())
    if values is not None and not values.is_nested:
        row.shape, row.dtype = list(values.shape), str(values.dtype).removeprefix("torch.")
    return row


def _sample(rows: list[BufferRow]) -> list[int]:
    """Small ones that the output depends on, and one of each sort before a second of any."""
    seen: Counter[tuple[str, str]] = Counter()
    order = []
    for position, row in enumerate(rows):
        sort = row.module, row.name.rpartition(".")[2]
        seen[sort] += 1
        order.append((seen[sort], not row.feeds_output, math.prod(row.shape), position))
    return within(((one[3], one[2]) for one in sorted(order)), SAMPLE_BUFFERS, SAMPLE_VALUES)


def _address(tensor: Any) -> int:
    return id(tensor) if tensor.layout is not sys.modules["torch"].strided else tensor.data_ptr()
