"""How torch shows its tensors, and what DDP and DTensor declare about replicas and shards."""

from __future__ import annotations

import contextlib
import sys
from functools import partial
from itertools import chain
from typing import Any

from ..checksums.dispatch import Replay, kernel_for, measure, measure_any
from ..device.cuda import uuids
from ..device.readback import fetch
from ..device.tensors import is_wrapper_subclass, local, own_shard, stored, torch_version
from ..events import ParameterRow
from ..models.naming import fsdp_parameters
from ..models.placement import Axis, Placements
from ..sketches.kernel import sketch
from .backend import Backend


class TorchBackend(Backend):
    name = "torch"
    has_version_counters = True
    local = staticmethod(local)
    kernel = staticmethod(kernel_for)

    def first_value(self, values: Any) -> Any:
        if values.is_sparse or not values.is_floating_point():
            return 0.0
        return fetch(float, values[(0,) * values.dim()])

    def measure(self, tensors: list[Any], plain: bool, replay: Replay | None = None) -> Any:
        return measure(tensors, replay) if plain else measure_any(tensors, replay)

    def sketch(self, tensors: dict[int, Any], divisor: Any = None) -> Any:
        return sketch(tensors, divisor)

    def quick_norms(self, tensors: list[Any]) -> Any:
        """On a GPU that takes a few launches, so a step without checksums still has its norm."""
        torch = sys.modules["torch"]
        own = list(map(local, tensors))
        places = [place for place, one in enumerate(own) if one is not None and one.numel()]
        present = [own[place] for place in places]
        if len({(one.device, one.dtype, one.layout) for one in present}) != 1:
            return None
        first = present[0]
        is_narrow_float = first.is_floating_point() and first.element_size() in (2, 4)
        is_dense = first.layout is torch.strided
        if not (first.is_cuda and is_dense and is_narrow_float and torch_version() >= (2, 4)):
            return None
        norms = torch.stack(torch._foreach_norm(present, 2, dtype=torch.float32))
        return fetch(partial(_spread, places, len(own)), norms)

    def are_plain(self, parameters: list[Any]) -> bool:
        torch = sys.modules["torch"]
        kinds = (torch.nn.Parameter, torch.Tensor)
        return all(type(one) in kinds and local(one) is not None for one in parameters)

    def signature(self, parameters: list[Any]) -> Any:
        learning = [parameter.requires_grad for parameter in parameters]
        return list(map(id, parameters)), learning, [parameter.dtype for parameter in parameters]

    def row(self, model: str, name: str, parameter: Any) -> ParameterRow:
        values, shard = local(parameter), own_shard(parameter)
        is_packed = values is None and is_wrapper_subclass(shard)
        if is_packed and stored(parameter):
            values = shard
        return ParameterRow(
            model=model,
            name=name,
            shape=[0] if values is None else list(values.shape),
            dtype=str(parameter.dtype).removeprefix("torch."),
            unreadable=is_packed and values is None,
            trainable=parameter.requires_grad,
        )

    def place(self, parameters: list[Any], modules: list[Any], placements: Placements) -> None:
        ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
        ignored = [_place_ddp(module, placements) for module in modules if isinstance(module, ddp)]
        for row in chain(*ignored):
            row.local |= row.ddp is None  # another wrapper may have taken it
        # FSDP2 puts its own axes first in a parameter's mesh.
        data_axes = {
            id(shard.sharded_param): shard.mesh_info.mesh.ndim for shard in fsdp_parameters(modules)
        }
        lines: dict[int, list[tuple[str, list[int]]]] = {}  # by the id of a mesh
        for parameter in parameters:
            if hasattr(parameter, "_local_tensor") and parameter.device_mesh.get_coordinate():
                if id(mesh := parameter.device_mesh) not in lines:
                    lines[id(mesh)] = _lines_through_rank(mesh)
                row, data = placements.rows[id(parameter)], data_axes.get(id(parameter), 0)
                along = enumerate(zip(lines[id(mesh)], parameter.placements))
                axes = (Axis(*line, _spell(how), axis < data) for axis, (line, how) in along)
                row.mesh, row.full_shape = placements.mesh(axes), list(parameter.shape)
                row.offset = _offset(parameter)

    def devices(self, parameters: list[Any]) -> tuple[str | None, list[str]]:
        return str(parameters[0].device) if parameters else None, uuids(parameters)


def _spread(places: list[int], count: int, norms: Any) -> list[float]:
    found = dict(zip(places, norms.tolist()))
    return [found.get(place, 0.0) for place in range(count)]


def _place_ddp(ddp: Any, placements: Placements) -> list[ParameterRow]:
    """Returns the rows that it was told to ignore."""
    dist, ignored = sys.modules["torch"].distributed, []
    # A wrapper that is half built, or whose group has been destroyed, declares nothing.
    with contextlib.suppress(AttributeError, KeyError, ValueError):
        group = placements.group(dist.get_process_group_ranks(ddp.process_group))
        for name, parameter in ddp.module.named_parameters():
            if (row := placements.rows.get(id(parameter))) is None:
                continue
            if name not in ddp.parameters_to_ignore:
                row.ddp = group
            else:
                ignored.append(row)
    return ignored


def _lines_through_rank(mesh: Any) -> list[tuple[str, list[int]]]:
    """Each axis of a device mesh: its name, and the ranks along it."""
    ranks, here = mesh.mesh, list(mesh.get_coordinate())
    names = getattr(mesh, "mesh_dim_names", None) or [""] * len(here)
    return [
        (name, ranks[(*here[:axis], slice(None), *here[axis + 1 :])].tolist())
        for axis, name in enumerate(names)
    ]


def _offset(tensor: Any) -> list[int] | None:
    for home in ("torch.distributed.tensor._utils", "torch.distributed._tensor._utils"):
        locate = getattr(sys.modules.get(home), "compute_local_shape_and_global_offset", None)
        if locate is not None:
            with contextlib.suppress(NotImplementedError):
                _, offset = locate(tensor.shape, tensor.device_mesh, tensor.placements)
                return [int(start) for start in offset]
            break
    return None


def _spell(placement: Any) -> str:
    if hasattr(placement, "dim"):
        return f"shard:{placement.dim}"
    return "replicate" if placement.is_replicate() else "partial"
