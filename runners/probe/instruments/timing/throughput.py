"""Counts the samples and tokens that each step trains on, where that can be told for certain."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import UserDict, deque
from typing import Any, NamedTuple

from ...core import Instrument, Step
from ...device.tensors import tensors_in

MAX_AHEAD = 2  # batches that a wrapper, such as Accelerate's, may draw before their step
MAX_BATCHES = 4096
MAX_LOADERS = 16


class Size(NamedTuple):
    samples: int | None
    tokens: int | None


class Queue:
    """One pass over a DataLoader. Backward passes take its batches in the order drawn."""

    def __init__(self) -> None:
        self.asked: deque[int] = deque(maxlen=MAX_BATCHES)  # samples in each batch yet to come
        self.drawn: deque[Size] = deque(maxlen=MAX_BATCHES)
        self.ahead: int | None = None  # batches that its first step left for later ones
        self.thread = 0

    def is_in_rhythm(self) -> bool:
        """After a step. Batches left over were skipped, evaluated, or shared one backward pass."""
        left, ahead = len(self.drawn), self.ahead
        if ahead is not None and left <= ahead:
            return True
        self.ahead = left if ahead is None and left <= MAX_AHEAD else 0
        if not self.ahead:
            self.drawn.clear()
        return not left


class Throughput(Instrument):
    name = "throughput"

    def attach(self) -> None:
        self._queues: weakref.WeakKeyDictionary[Any, Queue] = weakref.WeakKeyDictionary()
        self._current: Queue | None = None
        self._used: list[Queue] = []  # in this step
        self._trained: list[Size] = []
        self._had_batch = True  # the step before
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        self._torch = torch
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        self.probe.wrap(self, iterator, "_next_index", after=self._asked)
        self.probe.wrap(self, iterator, "_reset", before=self._reset)

    def _queue(self, iterator: Any) -> Queue:
        return self._queues.get(iterator) or self._queues.setdefault(iterator, Queue())

    def _reset(self, iterator: Any, *args: Any, **kwargs: Any) -> None:
        self._queues.pop(iterator, None)  # with persistent workers, it serves the next epoch too

    def _asked(self, indices: Any, iterator: Any) -> None:
        if isinstance(indices, (list, tuple)):
            self._queue(iterator).asked.append(len(indices))

    def on_batch(self, batch: Any, iterator: Any) -> None:
        queue = self._queue(iterator)
        asked = queue.asked.popleft() if queue.asked else None
        if self._torch.is_grad_enabled():
            queue.drawn.append(Size(_samples(batch, iterator, asked), _tokens(batch)))
            queue.thread, self._current = threading.get_ident(), queue
            self._use(queue)

    def _use(self, queue: Queue) -> None:
        if queue not in self._used:
            self._used = [*self._used[-MAX_LOADERS:], queue]

    def before_backward(self) -> None:
        queue = self._current
        if queue and queue.drawn and len(self._trained) < MAX_BATCHES:
            # Another thread draws at its own pace, which says nothing of this step.
            is_own = queue.thread == threading.get_ident()
            size = queue.drawn.popleft()
            self._trained.append(size if is_own else Size(None, None))
            self._use(queue)

    def after_update(self, step: Step) -> None:
        if step.updates:
            return
        trained, self._trained = self._trained, []
        rhythms, self._used = list(map(Queue.is_in_rhythm, self._used)), []
        # Where several steps share a batch, as in a GAN or PPO, it belongs to none of them.
        if self._had_batch and 0 < len(trained) < MAX_BATCHES and all(rhythms):
            samples, tokens = zip(*trained)
            step.event.sample_count = None if None in samples else sum(samples)
            step.event.token_count = None if None in tokens else sum(tokens)
        self._had_batch = bool(trained)


def _samples(batch: Any, iterator: Any, asked: int | None) -> int | None:
    """The dataset's items in it. Its shape need not show them: it may be time-first, or packed."""
    if not iterator._auto_collation:
        return None  # the dataset makes the batches
    data = sys.modules["torch"].utils.data
    first: Any = next(tensors_in(batch), None)
    shape = () if first is None or first.is_nested else first.shape
    if iterator._collate_fn is data.default_collate and shape:
        return int(shape[0])
    # A stream's last batch may be short, and its workers' batches may come in any order.
    is_exact = not isinstance(iterator._dataset, data.IterableDataset)
    return asked if is_exact or asked in shape[:2] else None


def _tokens(batch: Any) -> int | None:
    """Of `input_ids`, or of a pair of integer matrices that are inputs and their targets."""
    if isinstance(batch, (list, tuple)):
        if len(batch) != 2 or not all(map(_are_ids, batch)):
            return None
        shape = batch[0].shape
        return int(shape.numel()) if len(shape) == 2 and shape == batch[1].shape else None
    if isinstance(batch, (dict, UserDict)) and _are_ids(batch.get("input_ids")):
        return int(batch["input_ids"].numel())
    return None


def _are_ids(value: Any) -> bool:
    torch = sys.modules["torch"]
    is_dense = isinstance(value, torch.Tensor) and not value.is_nested
    return is_dense and value.dtype in (torch.int32, torch.int64)
