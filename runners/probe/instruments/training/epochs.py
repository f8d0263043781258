"""Records how each pass over a DataLoader begins: its order, and hashes of its first samples."""

from __future__ import annotations

import sys
import weakref
import zlib
from array import array
from collections import deque
from itertools import islice
from numbers import Integral
from typing import Any

from ...core import Instrument, Probe, Step
from ...device.tensors import tensors_in
from ...events import EpochEvent
from ...log import pack
from .samplers import describe_order
from .worker_generators import WorkerGenerators

# Enough to tell one order from another.
FEW_BATCHES, FEW_SAMPLES = 4, 32
# Where workers or ranks split the data, the first passes record enough to show an overlap.
LONG_PASSES, MANY_BATCHES, BATCHES_PER_WORKER = 2, 64, 8
MAX_ROWS, MAX_ROWS_OF_ALL_RANKS = 32, 512  # of a batch
MAX_TENSORS, MAX_VALUES = 8, 256  # of a sample, and of each of its tensors
FIRST_PASSES, STEPS_BETWEEN = 50, 1000
MAX_OPEN, MAX_LOADERS = 8, 64
MIN_STEPS = 2  # an evaluation's last batch is also followed by a step


class _Pass:
    """One pass, until its event is written."""

    def __init__(self, iterator: Any, event: EpochEvent, batches: int, rows: int) -> None:
        self.iterator, self.event = weakref.ref(iterator), event
        self._wanted, self._rows = batches, rows
        self._ahead: deque[tuple[int, list[int]]] = deque()  # batches that workers are fetching
        self._indices, self._samples, self._labels = array("I"), array("I"), array("I")
        self.generators: WorkerGenerators | None = None
        self.drawn_in = self.fed_in = -1  # the last step with a batch, and one that trained on it
        self.steps = 0  # that have trained on it

    @property
    def is_full(self) -> bool:
        count = len(self.event.steps)
        has_enough = count >= self._wanted and max(len(self._samples), count) >= FEW_SAMPLES
        return has_enough or count == self.event.batches

    def add_indices(self, indices: Any) -> None:
        if not self.is_full and not self.event.iterable:
            batch = indices if isinstance(indices, (list, tuple)) else [indices]
            self._ahead.append((len(batch), list(map(_index, batch[: self._rows]))))

    def add_batch(self, batch: Any, step: int) -> None:
        size, indices = self._ahead.popleft() if self._ahead else (None, [])
        samples, labels = _sample_hashes(batch, size, self._rows)
        count = max(len(indices), len(samples))
        for kept, new in (self._indices, indices), (self._samples, samples), (self._labels, labels):
            kept.extend(new or [0] * count)
        self.event.steps.append(step)
        self.event.sizes.append(count)

    def finished(self) -> EpochEvent:
        event = self.event
        event.indices, event.samples = pack(self._indices), pack(self._samples)
        event.labels = pack(self._labels)
        event.generators = (self.generators and self.generators.read()) or None
        return event


class Epochs(Instrument):
    name = "epochs"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._open: dict[int, _Pass] = {}  # by the id of its iterator
        self._latest: _Pass | None = None  # the one that gave the last batch
        self._forking: WorkerGenerators | None = None  # while an iterator starts its workers
        self._begun: dict[Any, tuple[int, int]] = {}  # by loader: its passes, and the last's step
        self._datasets: deque[tuple[weakref.ref[Any], int]] = deque(maxlen=MAX_LOADERS)
        self._loads = self._optimizer = 0
        self._hooks_of_a_pass = (
            self._sampled,
            self.on_batch,
            self.before_backward,
            self.after_update,
        )

    def attach(self) -> None:
        self.probe.when_imported(self, "torch", self._hook)

    def _hook(self, torch: Any) -> None:
        self._torch, base = torch, torch.utils.data.dataloader._BaseDataLoaderIter
        self.probe.wrap(self, base, "__init__", after=self._created)
        self.probe.wrap(self, base, "_reset", after=self._reset)
        self.probe.wrap(self, base, "_next_index", after=self._sampled)

    @property
    def samples(self) -> int | None:
        """In the largest dataset that a loader has read."""
        return max((length or 0 for *_, length in list(self._begun)), default=0) or None

    def _created(self, _: None, iterator: Any, loader: Any) -> None:
        self._begin(iterator, loader)
        own = self._open.get(id(iterator))
        # The workers of a stream may share a seed, to shuffle alike before each takes its part.
        if own and own.event.workers > 1 and not own.event.iterable:
            self._forking = own.generators = WorkerGenerators(own.event.workers)

    def _reset(self, _: None, iterator: Any, loader: Any, first_iter: bool = False) -> None:
        """Called once the workers have started, and for each later pass of persistent ones."""
        self._forking = None
        if not first_iter:
            self._begin(iterator, loader)

    def _begin(self, iterator: Any, loader: Any) -> None:
        for key, own in self._open.copy().items():
            if own.iterator() in (None, iterator):
                self._close(key)
        dataset, workers, step = iterator._dataset, iterator._num_workers, self.probe.completed
        is_iterable = isinstance(dataset, self._torch.utils.data.IterableDataset)
        length = None if is_iterable else _length(dataset)
        # A script may make its loader anew for each epoch.
        kind = type(dataset).__name__, type(loader.sampler).__name__, length
        passes, last = self._begun.get(kind, (0, 0))
        is_due = passes < FIRST_PASSES or step >= last + STEPS_BETWEEN
        has_room = len(self._open) < MAX_OPEN and (passes or len(self._begun) < MAX_LOADERS)
        if not (is_due and has_room):
            return
        self._begun[kind] = passes + 1, step
        number = self._number(dataset if type(dataset).__weakrefoffset__ else loader)
        event = EpochEvent(
            steps=[], sizes=[], indices="", samples="", labels="", dataset=number, length=length
        )
        event.iterable, event.workers = is_iterable, workers
        ranks = max(self.probe.log.world_size, iterator._world_size)
        is_long = passes < LONG_PASSES and (workers > 1 or ranks > 1)
        batches = max(MANY_BATCHES, BATCHES_PER_WORKER * workers) if is_long else FEW_BATCHES
        rows = max(2, min(MAX_ROWS, MAX_ROWS_OF_ALL_RANKS // ranks))
        self._open[id(iterator)] = _Pass(iterator, event, batches, rows)
        self.probe.wake(*self._hooks_of_a_pass)

    def _number(self, dataset: Any) -> int:
        for known, number in self._datasets:
            if known() is dataset:
                return number
        number = self._datasets[-1][1] + 1 if self._datasets else 0
        self._datasets.append((weakref.ref(dataset), number))
        return number

    def _sampled(self, indices: Any, iterator: Any) -> None:
        if own := self._open.get(id(iterator)):
            if own.event.sampler is None:  # only now has a lazy sampler read its settings
                describe_order(iterator, own.event)
            own.add_indices(indices)

    def on_batch(self, batch: Any, iterator: Any) -> None:
        own = self._latest = self._open.get(id(iterator))
        if own:
            step = self.probe.completed + 1
            if not own.is_full:
                own.add_batch(batch, step)
            if self._torch.is_grad_enabled():
                # Of two loaders that are zipped, the first gives a batch at every step too.
                if own.drawn_in == step - 1:
                    own.fed_in = step
                own.drawn_in = step

    def before_backward(self) -> None:
        if (own := self._latest) and own.drawn_in == self.probe.completed + 1:
            own.fed_in = own.drawn_in

    def after_update(self, step: Step) -> None:
        if not self._open:
            self._latest = None
            self.probe.sleep(*self._hooks_of_a_pass)
            if self._open:  # another thread has just begun one
                self.probe.wake(*self._hooks_of_a_pass)
            return
        self._optimizer = max(self._optimizer, step.optimizer_number)
        for key, own in self._open.copy().items():
            if own.fed_in == step.number:
                own.steps += not step.updates
                own.event.stage = self._loads + self._optimizer
            if own.iterator() is None or (own.is_full and own.steps >= MIN_STEPS):
                self._close(key)

    def _close(self, key: int) -> None:
        own = self._open.pop(key, None)
        if own and own.steps >= MIN_STEPS:
            self.probe.emit(own.finished())

    def on_loaded(self, path: str) -> None:
        self._loads += 1

    def on_rank(self) -> None:
        """Steps count from 1 again, and the batch for the first may have been drawn."""
        self._open = {key: own for key, own in self._open.copy().items() if not own.steps}
        for own in self._open.values():
            own.event.steps[:] = [1] * len(own.event.steps)
            own.drawn_in, own.fed_in = min(own.drawn_in, 1), min(own.fed_in, 1)

    def on_run(self) -> None:
        self._begun.clear()

    def on_exit(self) -> None:
        for key in list(self._open):
            self._close(key)

    def on_fork(self) -> None:
        watch, self._forking, self._latest, self._open = self._forking, None, None, {}
        if watch is not None:
            fetcher = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
            self.probe.wrap_plain(self, fetcher, "fetch", watch.before_fetch, watch.after_fetch)


def _length(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:  # with a sampler of the script's own, it need not have one
        return None


def _index(index: Any) -> int:
    if type(index) is not int and not isinstance(index, Integral):
        is_number = _is_readable(index) and index.numel() == 1 and not index.is_floating_point()
        if not is_number:
            return 0
    return (int(index) + 1) & 0xFFFFFFFF


def _is_readable(tensor: Any) -> bool:
    """On a GPU, reading it would take a launch or a wait."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())


def _sample_hashes(batch: Any, size: int | None, rows: int) -> tuple[list[int], list[int]]:
    """Of a batch's first samples, and of their labels. Either is empty if it cannot be told."""
    found = list(islice(tensors_in(batch), MAX_TENSORS))
    # What is left of a sample without one of its tensors may be a label that many share.
    if not found or not all(map(_is_readable, found)):
        return [], []
    size = size or (len(found[0]) if found[0].dim() else 0)
    tensors = [one.detach() for one in found if one.dim() and one.numel() and len(one) == size]
    if not tensors:
        return [], []
    columns = [_row_hashes(tensor[:rows]) for tensor in tensors]
    samples = [zlib.crc32(array("I", row)) for row in zip(*columns)]
    smallest = min(reversed(range(len(tensors))), key=lambda place: tensors[place].numel())
    # A running number, such as a sample's position in its file, says nothing of the sample.
    values = (
        tensors[smallest][:rows].flatten().tolist() if tensors[smallest].numel() == size else []
    )
    return samples, [] if values and values == sorted(values) else columns[smallest]


def _row_hashes(tensor: Any) -> list[int]:
    import ctypes

    rows = tensor.reshape(len(tensor), -1)
    if rows.shape[1] > MAX_VALUES:
        rows = rows[:, :: (rows.shape[1] // MAX_VALUES + 1) | 1]
    rows = rows.contiguous()
    width = rows.shape[1] * rows.element_size()
    data = ctypes.string_at(rows.data_ptr(), len(rows) * width)
    return [zlib.crc32(data[start : start + width]) for start in range(0, len(data), width)]
