"""What OneFlow's DDP, placements and sbp declare about a parameter's copies and shards."""

from __future__ import annotations

import sys
from typing import Any

Line = tuple[int, ...]  # the ranks along one axis of a placement, through this rank


class Placements:
    """The placement fields of rows. Lists of ranks are stored once, in `groups`."""

    def __init__(self, modules: list[Any], parameters: list[Any]) -> None:
        self.groups: list[list[int]] = []
        wrapped = (module for module in modules if vars(module).get("_is_ddp_module"))
        self._ddp = {id(parameter) for module in wrapped for parameter in module.parameters()}
        # OneFlow's axes have no roles. One along which every weight is whole can only split data.
        self._splitting = {
            line for one in parameters for line, how in _axes(one) if how != "replicate"
        }

    def of(self, parameter: Any) -> dict[str, Any]:
        env = sys.modules["oneflow"].env
        if parameter.is_local:
            everyone = tuple(range(env.get_world_size()))
            return {"ddp": self._group(everyone)} if id(parameter) in self._ddp else {}
        shape, offset, mesh = list(parameter.shape), [0] * parameter.ndim, []
        for line, how in _axes(parameter):
            if how.startswith("shard:"):  # the first ranks take what does not divide
                dim, place = int(how.partition(":")[2]), line.index(env.get_rank())
                each, over = divmod(shape[dim], len(line))
                offset[dim] += place * each + min(place, over)
                shape[dim] = each + (place < over)
            data = line not in self._splitting
            axis = {"name": "dp" if data else "tp", "ranks": self._group(line), "placement": how}
            mesh.append({**axis, "data_parallel": data})
        return {"mesh": mesh, "full_shape": list(parameter.shape), "offset": offset}

    def _group(self, line: Line) -> int:
        if sorted(line) not in self.groups:
            self.groups.append(sorted(line))
        return self.groups.index(sorted(line))


def _axes(parameter: Any) -> list[tuple[Line, str]]:
    if parameter.is_local:
        return []
    ranks = parameter.placement.ranks
    here = [int(at[0]) for at in (ranks == sys.modules["oneflow"].env.get_rank()).nonzero()]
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
