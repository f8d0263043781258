"""How OneFlow shows its tensors, and what its DDP, placements and sbp declare about them.

Only this rank's own part of a tensor is read, since a global tensor's `numpy` is a collective.
"""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from ..checksums.definition import Measures, zeros
from ..events import ParameterRow
from ..models.placement import Axis, Placements
from ..sketches.arrays import sketch_arrays
from .backend import Backend

BATCH = 1 << 20  # values that are read at a time
# OneFlow cannot show a tensor's bits on a device, so each checksum copies the tensor to the host.
DEVICE_STRIDE = 64
_FLOATS = ("float16", "bfloat16", "float32", "float64")

Line = tuple[int, ...]  # the ranks along one axis of a placement, through this rank


class OneFlowBackend(Backend):
    name = "oneflow"

    def local(self, tensor: Any) -> Any:
        return tensor.detach() if tensor.is_local else tensor.detach().to_local()

    def first_value(self, values: Any) -> float:
        return float(_read([values.flatten()[:1]])[1][0])

    def measure(self, tensors: list[Any], plain: bool = False, replay: Any = None) -> Measures:
        # Imported late: every Python process of a job loads the probe, and few of them train.
        from ..checksums.arrays import measure_arrays
        from ..checksums.c_kernel import KINDS

        found = zeros(len(tensors))
        for kind, arrays in self._arrays(enumerate(tensors), KINDS):
            flat = [values.ravel() for values in arrays.values()]
            if kind == "bfloat16":  # NumPy has none, so OneFlow widens it, which appends zeros
                flat = [(values.view("i4") >> 16).astype("i2") for values in flat]
            part = measure_arrays([(values, kind) for values in flat])
            for digest, norm, position in zip(*part, arrays):
                found.digests[position], found.norms[position] = digest, norm
        return found

    def sketch(self, tensors: dict[int, Any], divisor: Any = None) -> str:
        """A gradient that is still a partial sum, as a script can ask for, is left out."""
        summed = ((at, one) for at, one in tensors.items() if one is None or not _is_partial(one))
        batches = self._arrays(summed, _FLOATS)
        return sketch_arrays(pair for _, arrays in batches for pair in arrays.items())

    def _arrays(
        self, tensors: Iterable[tuple[int, Any]], dtypes: Container[str]
    ) -> Iterator[tuple[str, dict[int, Any]]]:
        """Those of these dtypes that have values here, by position, a few of a dtype at a time."""
        kinds: dict[tuple[str, str], dict[int, Any]] = {}
        for position, tensor in tensors:
            if tensor is not None and (values := self.local(tensor)).numel():
                kinds.setdefault((_dtype(values), str(values.device)), {})[position] = values
        for (kind, _), alike in kinds.items():
            waiting = iter(alike.items())
            for sizes, flat in _batches(list(alike.values())) if kind in dtypes else ():
                spans = zip(sizes, accumulate(sizes), waiting)
                yield kind, {at: flat[end - n : end].reshape(t.shape) for n, end, (at, t) in spans}

    def scalar(self, tensor: Any) -> Any:
        """A copy of a lone number, for `numbers`; None for anything else, or on other ranks.

        Of a partial sum a rank has only its term. That is multiplied by the number of terms, so
        that the mean over the ranks is the whole, as it is of DDP's losses.
        """
        if tensor.numel() != 1 or not tensor.is_floating_point() or not self.is_here(tensor):
            return None
        flow, terms = sys.modules["oneflow"], 1
        if tensor.is_global:
            for size, how in zip(tensor.placement.ranks.shape, tensor.sbp):
                terms *= size if how == flow.sbp.partial_sum else 1
        value = self.local(tensor)
        return value.to(flow.float64).reshape(1) * terms if value.numel() else None

    def min_stride(self, parameters: list[Any]) -> int:
        return DEVICE_STRIDE if (self.devices(parameters)[0] or "").startswith("cuda") else 1

    def is_here(self, parameter: Any) -> bool:
        """Every rank builds the whole model, and holds only its stage."""
        return bool(parameter.is_local or _rank() in parameter.placement.ranks)

    def signature(self, parameters: list[Any]) -> Any:
        """`to_global` moves a global parameter in place."""
        return [
            (id(one), one.requires_grad, one.dtype, one.is_global and (one.placement, one.sbp))
            for one in parameters
        ]

    def row(self, model: str, name: str, parameter: Any) -> ParameterRow:
        shape, dtype = list(self.local(parameter).shape), _dtype(parameter)
        trainable = bool(parameter.requires_grad)
        return ParameterRow(model=model, name=name, shape=shape, dtype=dtype, trainable=trainable)

    def place(self, parameters: list[Any], modules: list[Any], placements: Placements) -> None:
        wrapped = (module for module in modules if vars(module).get("_is_ddp_module"))
        in_ddp = {id(parameter) for module in wrapped for parameter in module.parameters()}
        # OneFlow's axes have no roles. One along which every weight is whole can only split data.
        splitting = {line for one in parameters for line, how in _axes(one) if how != "replicate"}
        for parameter in parameters:
            row = placements.rows[id(parameter)]
            if parameter.is_global:
                row.mesh = placements.mesh(
                    Axis("tp", line, how) if line in splitting else Axis("dp", line, how, True)
                    for line, how in _axes(parameter)
                )
                row.full_shape, row.offset = list(parameter.shape), _offset(parameter)
            elif id(parameter) in in_ddp:
                row.ddp = placements.group(range(sys.modules["oneflow"].env.get_world_size()))

    def devices(self, parameters: list[Any]) -> tuple[str | None, list[str]]:
        return str(self.local(parameters[0]).device) if parameters else None, []


def numbers(scalars: Sequence[Any]) -> list[float]:
    return [value for _, values in _batches(scalars) for value in values.tolist()]


def _rank() -> int:
    return int(sys.modules["oneflow"].env.get_rank())


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("oneflow.")


def _is_partial(tensor: Any) -> bool:
    return bool(tensor.is_global and sys.modules["oneflow"].sbp.partial_sum in tensor.sbp)


def _offset(parameter: Any) -> list[int]:
    shape, offset = list(parameter.shape), [0] * parameter.ndim
    for line, how in _axes(parameter):
        if how.startswith("shard:"):  # the first ranks take what does not divide
            dim, place = int(how.partition(":")[2]), line.index(_rank())
            each, over = divmod(shape[dim], len(line))
            offset[dim] += place * each + min(place, over)
            shape[dim] = each + (place < over)
    return offset


def _axes(parameter: Any) -> list[tuple[Line, str]]:
    if parameter.is_local:
        return []
    ranks = parameter.placement.ranks
    here = [int(at[0]) for at in (ranks == _rank()).nonzero()]
    return [
        (
            tuple(ranks[(*here[:axis], slice(None), *here[axis + 1 :])].tolist()),
            _spell(how, parameter),
        )
        for axis, how in enumerate(parameter.sbp)
    ]


def _spell(how: Any, parameter: Any) -> str:
    sbp = sys.modules["oneflow"].sbp
    splits = (f"shard:{dim}" for dim in range(parameter.ndim) if how == sbp.split(dim))
    return next(splits, "replicate" if how == sbp.broadcast else "partial")


def _batches(tensors: Sequence[Any]) -> Iterator[tuple[list[int], Any]]:
    """Sizes, and an array of the values. Each read waits for OneFlow's threads: join small ones."""
    batch: list[Any] = []
    size = 0
    for tensor in tensors:
        if batch and (size + tensor.numel() > BATCH or tensor.device != batch[0].device):
            yield _read(batch)
            batch, size = [], 0
        # A detached view has lost its offset, so that a view of it would show other values. DDP's
        # gradients are such views of its buckets.
        batch.append(tensor.clone().flatten() if tensor.dim() > 1 else tensor.flatten())
        size += tensor.numel()
    if batch:
        yield _read(batch)


def _read(batch: list[Any]) -> tuple[list[int], Any]:
    joined = batch[0] if len(batch) == 1 else sys.modules["oneflow"].cat(batch)
    sizes = [tensor.numel() for tensor in batch]
    return sizes, sys.modules["numpy"].ascontiguousarray(joined.numpy())
