"""Records which data a step trained on, by digests and sums of it."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator
from itertools import islice, repeat
from operator import is_not
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import Replay, measure
from ...core import Instrument, Step
from ...device.readback import fetch, then
from ...device.tensors import autograd_nodes, local, tensors_in
from ...events import SamplerShard
from ...sketches.definition import SAMPLE_MODULUS
from .samplers import sampler_shard
from .sketches import Sketches

FIRST_STEPS = 8  # which say how the data is split
MAX_TENSORS = 4
MAX_VALUES = 1 << 15  # of each tensor, evenly spread

MAX_BATCHES = 256  # in a step; a script that reads more is not reading them to train on
CHUNK = 1 << 17
NEAR_THE_LOSS = 24  # nodes
_MIXER = 0x1E3779B97F4A7C15


class Batches(Instrument):
    """Digests of what a DataLoader gave, and of what the model was called with."""

    name = "batches"

    def attach(self) -> None:
        self._begin_step()
        self._size: int | None = None  # of the last batch
        self._of_batch, self._of_inputs = Replay(), Replay()
        probe = self.probe
        probe.when_imported(self, "torch", self._hook)
        probe.when_imported(self, "torch.distributed.fsdp._fully_shard._fsdp_state", self._fsdp)

    def _hook(self, torch: Any) -> None:
        self._training = torch.is_grad_enabled
        ddp = torch.nn.parallel.DistributedDataParallel
        if hasattr(ddp, "_pre_forward"):
            self.probe.wrap(self, ddp, "_pre_forward", before=self._called)

    def _fsdp(self, module: Any) -> None:
        self.probe.wrap(self, module.FSDPState, "_root_pre_forward", before=self._fsdp_called)

    def _begin_step(self) -> None:
        self._batch: tuple[Any, int, SamplerShard | None] | None = None  # its digest, its number
        self._inputs: Any = None  # their digest
        self._rows: int | None = None
        self._was_called = False

    def on_batch(self, batch: Any, iterator: Any) -> None:
        is_early = self.probe.completed < FIRST_STEPS
        shard = sampler_shard(iterator._index_sampler) if is_early else None
        tensors = list(islice(tensors_in(batch), MAX_TENSORS))
        self._batch = _digest(tensors, self._of_batch), iterator._num_yielded, shard
        first = tensors[0] if tensors else None
        shape = () if first is None or first.is_nested else first.shape
        self._size = shape[0] if shape else None

    def before_backward(self) -> None:
        """Only a batch that a backward pass follows counts; an evaluation's do not."""
        if self._size is not None:
            self._rows, self._size = (self._rows or 0) + self._size, None

    def _called(self, model: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self._was_called and self._training():
            tensors = list(islice(tensors_in((args, kwargs)), MAX_TENSORS))
            self._inputs, self._was_called = _digest(tensors, self._of_inputs), True

    def _fsdp_called(self, state: Any, module: Any, args: Any, kwargs: Any) -> None:
        self._called(module, *args, **kwargs)

    def after_update(self, step: Step) -> None:
        event = step.event
        if self._batch is not None:  # or a step's second optimizer would take the batch away
            event.batch, event.batch_number, event.data_part = self._batch
        if self._rows is not None:
            event.batch_size = self._rows
        if self._was_called:
            event.inputs = self._inputs
        self._begin_step()


def _digest(tensors: list[Any], replay: Replay) -> Any:
    # Those that are like the last samples are their own samples.
    if (measures := replay.again(tensors)) is None:
        samples = list(map(_sample, map(local, tensors)))
        if not any(map(is_not, samples, repeat(None))):
            return None
        measures = measure(samples, replay)
    return then(_joined, measures)


def _joined(measures: Measures) -> str:
    return f"{zlib.crc32(measures.digests):08x}"


def _sample(tensor: Any) -> Any:
    if tensor is None or tensor.is_nested or tensor.is_quantized:
        return None
    if tensor.numel() <= MAX_VALUES:
        return tensor
    if tensor.is_sparse or not tensor.is_contiguous():
        return None if tensor.is_sparse or len(tensor) == 1 else _sample(tensor[:1].contiguous())
    return tensor.view(-1)[:: (tensor.numel() // MAX_VALUES + 1) | 1]


class Samples(Instrument):
    """Sums that ignore order, so that data-parallel shares add up.

    They are of the batches from a DataLoader; for a script that has none, of the labels of its
    cross-entropy.
    """

    name = "samples"

    def attach(self) -> None:
        self._sketches = self.probe.instrument(Sketches)
        self.on_fork()

    def on_fork(self) -> None:
        self._batches: list[Any] = []
        self._labels: list[Any] = []

    def _wants(self, sums: list[Any]) -> bool:
        due = self._sketches.is_due(self.probe.completed + 1)
        return due and len(sums) <= MAX_BATCHES

    def on_batch(self, batch: Any, iterator: Any) -> None:
        if self._wants(self._batches) and sys.modules["torch"].is_grad_enabled():
            tensors = [tensor for tensor in map(local, tensors_in(batch)) if _is_plain(tensor)]
            if tensors:
                self._batches.append(then(_total, *map(_mixed_sum, tensors)))

    def on_backward_roots(self, roots: list[Any], seeded: bool) -> None:
        if not self._wants(self._labels):
            return
        for node in autograd_nodes(roots, NEAR_THE_LOSS):
            # Under a hook, such as checkpointing's, reading a saved tensor would run the hook.
            saved: Any = getattr(node, "_raw_saved_target", None)
            hook = getattr(saved, "unpack_hook", "unknown in this torch")
            is_readable = type(node).__name__.startswith("NllLoss") and hook is None
            if is_readable and _is_plain(labels := local(saved.data)):
                self._labels.append(_mixed_sum(labels))

    def on_gradients(self, step: Step) -> None:
        if 0 < len(self._batches) <= MAX_BATCHES:
            step.event.samples = then(lambda *sums: list(sums), *self._batches)
        if 0 < len(self._labels) <= MAX_BATCHES:
            step.event.labels = then(_total, *self._labels)
        self.on_fork()
        hooks = self.on_batch, self.on_backward_roots, self.on_gradients
        self.probe.sleep(*hooks, until=self._sketches.next_due(step.number))


def _is_plain(tensor: Any) -> bool:
    if tensor is None or tensor.layout is not sys.modules["torch"].strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())


def _total(*sums: Any) -> int:
    return sum(map(int, sums)) % SAMPLE_MODULUS


def _mixed_sum(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    words = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for chunk in _chunks(tensor):
        mixed = chunk.view(words).to(torch.int64) * _MIXER
        total += mixed.bitwise_xor_(mixed >> 29).sum()
    return fetch(_total, total)


def _chunks(tensor: Any) -> Iterator[Any]:
    """Flattening may copy, so it is done to a few samples at a time."""
    size = tensor.numel()
    for slab in tensor.split(max(1, CHUNK * len(tensor) // size)) if size > CHUNK else [tensor]:
        yield from slab.reshape(-1).split(CHUNK)
