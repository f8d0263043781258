"""Records a digest of the data: what a DataLoader gave, and what the model was called with."""

from __future__ import annotations

import sys
import zlib
from itertools import islice
from typing import Any

from ...checksums import measure
from ...instrument import Instrument, Step
from ...readback import then
from ...tensors import local, tensors_in

FIRST_STEPS = 8  # which say how the data is split
MOST_TENSORS = 4
MOST_VALUES = 1 << 15  # of each tensor, evenly spread


class Batches(Instrument):
    name = "batches"

    def attach(self) -> None:
        self._fields: dict[str, Any] = {}
        self._size: int | None = None  # of the last batch
        probe = self.probe
        probe.when_imported(self, "torch", self._hook)
        probe.when_imported(self, "torch.distributed.fsdp._fully_shard._fsdp_state", self._fsdp)

    def _hook(self, torch: Any) -> None:
        self._training = torch.is_grad_enabled
        loading = torch.utils.data.dataloader._BaseDataLoaderIter
        self.probe.wrap(self, loading, "__next__", after=self._loaded)
        ddp = torch.nn.parallel.DistributedDataParallel
        if hasattr(ddp, "_pre_forward"):
            self.probe.wrap(self, ddp, "_pre_forward", before=self._called)

    def _fsdp(self, module: Any) -> None:
        self.probe.wrap(self, module.FSDPState, "_root_pre_forward", before=self._fsdp_called)

    def _loaded(self, batch: Any, iterator: Any) -> None:
        self._fields.update(batch=_digest(batch), batch_number=iterator._num_yielded)
        first = next(tensors_in(batch), None)
        self._size = first.shape[0] if first is not None and _has_rows(first) else None
        if self.probe.completed < FIRST_STEPS:
            self._fields["data_part"] = _part(iterator._index_sampler)

    def before_backward(self) -> None:
        """Only a batch that a backward pass follows counts; an evaluation's do not."""
        if self._size is not None:
            self._fields["batch_size"] = self._fields.get("batch_size", 0) + self._size
            self._size = None

    def _called(self, model: Any, /, *args: Any, **kwargs: Any) -> None:
        if "inputs" not in self._fields and self._training():
            self._fields["inputs"] = _digest((args, kwargs))

    def _fsdp_called(self, state: Any, module: Any, args: Any, kwargs: Any) -> None:
        self._called(module, *args, **kwargs)

    def after_update(self, step: Step) -> None:
        step.fields.update(self._fields)
        self._fields = {}


def _has_rows(tensor: Any) -> bool:
    return not tensor.is_nested and tensor.dim() > 0


def _part(sampler: Any) -> list[int] | None:
    """Which of how many parts of the data set a sampler gives this rank."""
    distributed = sys.modules["torch.utils.data.distributed"].DistributedSampler
    for _ in range(4):
        own = getattr(sampler, "__dict__", {})
        if isinstance(sampler, distributed):
            part = [own.get("rank"), own.get("num_replicas")]
        else:  # Accelerate's BatchSamplerShard
            part = [own.get("process_index"), own.get("num_processes")]
        if isinstance(part[0], int) and isinstance(part[1], int) and part[1] > 1:
            return [part[0], part[1]]
        sampler = own.get("sampler", own.get("batch_sampler"))
    return None


def _digest(value: Any) -> Any:
    tensors = [_sample(local(tensor)) for tensor in islice(tensors_in(value), MOST_TENSORS)]
    if not any(tensor is not None for tensor in tensors):
        return None
    return then(lambda measures: f"{zlib.crc32(measures.digests):08x}", measure(tensors))


def _sample(tensor: Any) -> Any:
    if tensor is None or tensor.is_nested or tensor.is_quantized:
        return None
    if tensor.numel() <= MOST_VALUES:
        return tensor
    if tensor.is_sparse or not tensor.is_contiguous():
        return None if tensor.is_sparse or len(tensor) == 1 else _sample(tensor[:1].contiguous())
    return tensor.view(-1)[:: (tensor.numel() // MOST_VALUES + 1) | 1]
