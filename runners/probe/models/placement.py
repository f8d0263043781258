"""What DDP, DTensor and adapters declare about where a parameter's copies and shards are."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple


class Axis(NamedTuple):
    """Ranks that each hold a copy of a parameter, or each a shard of it."""

    name: str
    ranks: list[int]
    placement: str = "replicate"
    data_parallel: bool = False


class Pieces(NamedTuple):
    """Flat slices that this rank holds of the user's parameters, in place of one parameter."""

    read: Callable[[Any], list[Any]]  # given that parameter, of which it keeps nothing
    names: list[str] | None = None  # within its module; None for one piece under its own name


def fsdp_parameters(modules: list[Any]) -> Iterator[Any]:
    """FSDP2's own record of each parameter that it manages."""
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in [state._fsdp_param_group] if groups is None else groups:
                yield from group.fsdp_params if group else ()


class Placements:
    """The placement fields of rows. Lists of ranks are stored once, in `groups`."""

    def __init__(self, modules: list[Any]) -> None:
        self._groups: dict[tuple[int, ...], int] = {}
        self._meshes: dict[int, list[tuple[str, int]]] = {}
        self._ddp: dict[int, int] = {}
        self._declared: dict[int, dict[str, Any]] = {}
        self.pieces: dict[int, Pieces] = {}
        self._ignored: set[int] = set()
        # FSDP2 puts its own axes first in a parameter's mesh.
        self._data_axes = {
            id(shard.sharded_param): shard.mesh_info.mesh.ndim for shard in fsdp_parameters(modules)
        }
        torch = sys.modules["torch"]
        for module in modules:
            if isinstance(module, torch.nn.parallel.DistributedDataParallel):
                self._add_ddp(module, torch.distributed)

    @property
    def groups(self) -> list[list[int]]:
        return [list(group) for group in self._groups]

    def declare(
        self, parameter: Any, *axes: Axis, pieces: Pieces | None = None, **fields: Any
    ) -> None:
        """An adapter's word on a parameter. `fields` go into its row as they are."""
        declared = self._declared.setdefault(id(parameter), {})
        declared.update(fields)
        for axis in axes:
            if len(axis.ranks) > 1:
                row = {**axis._asdict(), "ranks": self._group(axis.ranks)}
                declared.setdefault("mesh", []).append(row)
        if pieces is not None:
            self.pieces[id(parameter)], declared["flat"] = pieces, True

    def of(self, parameter: Any) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if id(parameter) in self._ddp:
            fields["ddp"] = self._ddp[id(parameter)]
        elif id(parameter) in self._ignored:
            fields["local"] = True
        fields.update(self._declared.get(id(parameter), ()))
        if hasattr(parameter, "_local_tensor") and parameter.device_mesh.get_coordinate():
            fields.update(self._of_dtensor(parameter))
        return fields

    def _group(self, ranks: list[int]) -> int:
        return self._groups.setdefault(tuple(sorted(ranks)), len(self._groups))

    def _add_ddp(self, ddp: Any, dist: Any) -> None:
        # A wrapper that is half built, or whose group has been destroyed, declares nothing.
        with contextlib.suppress(AttributeError, KeyError, ValueError):
            group = self._group(dist.get_process_group_ranks(ddp.process_group))
            for name, parameter in ddp.module.named_parameters():
                if name in ddp.parameters_to_ignore:
                    self._ignored.add(id(parameter))
                else:
                    self._ddp[id(parameter)] = group

    def _axes(self, mesh: Any) -> list[tuple[str, int]]:
        if id(mesh) not in self._meshes:
            ranks, here = mesh.mesh, list(mesh.get_coordinate())
            names = getattr(mesh, "mesh_dim_names", None) or [""] * len(here)
            self._meshes[id(mesh)] = [
                (name, self._group(ranks[(*here[:axis], slice(None), *here[axis + 1 :])].tolist()))
                for axis, name in enumerate(names)
            ]
        return self._meshes[id(mesh)]

    def _of_dtensor(self, parameter: Any) -> dict[str, Any]:
        mesh, placements = parameter.device_mesh, parameter.placements
        data_axes = self._data_axes.get(id(parameter), 0)
        axes = [
            {"name": name, "ranks": ranks, "placement": _spell(how), "data_parallel": n < data_axes}
            for n, ((name, ranks), how) in enumerate(zip(self._axes(mesh), placements))
        ]
        fields = {"mesh": axes, "full_shape": list(parameter.shape)}
        for home in ("torch.distributed.tensor._utils", "torch.distributed._tensor._utils"):
            locate = getattr(sys.modules.get(home), "compute_local_shape_and_global_offset", None)
            if locate is not None:
                with contextlib.suppress(NotImplementedError):
                    _, offset = locate(parameter.shape, mesh, placements)
                    fields["offset"] = [int(start) for start in offset]
                break
        return fields


def _spell(placement: Any) -> str:
    if hasattr(placement, "dim"):
        return f"shard:{placement.dim}"
    return "replicate" if placement.is_replicate() else "partial"
