"""Where ColossalAI's optimizer wrappers keep master weights, whole or in ZeRO's partitions."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import Any

from ..models.optimizers import Engine
from ..models.pieces import Piece
from ..models.placement import Axis, Placements
from .adapter import ranks_of


class WrapperEngine(Engine):
    """A wrapper whose optimizer holds each parameter, or a whole master copy in its place."""

    def optimizers(self) -> list[Any]:
        return [self.owner.optim]

    def masters(self) -> Iterable[tuple[Any, Any]]:
        """Each parameter that has a master copy, with that copy."""
        return ()

    def trained(self) -> list[list[Any]]:
        working = {id(master): parameter for parameter, master in self.masters()}
        groups = (group["params"] for group in self.settings())
        return [[working.get(id(held), held) for held in group] for group in groups]

    def gradients(self, parameters: list[Any]) -> list[Any] | None:
        masters = {id(parameter): master for parameter, master in self.masters()}
        return [masters.get(id(parameter), parameter).grad for parameter in parameters]

    def pieces(self) -> list[Piece]:
        return [Piece(own, 0, math.prod(own.shape), master) for own, master in self.masters()]

    def declare(self, placements: Placements) -> None:
        for parameter, master in self.masters():
            placements.declare_pieces(parameter, parameter.shape, master=master.dtype)


class MixedPrecisionEngine(WrapperEngine):
    def masters(self) -> Iterable[tuple[Any, Any]]:
        pairs = self.owner.working_to_master_map.items()
        return ((parameter, master) for parameter, master in pairs if master is not parameter)


class ZeroEngine(WrapperEngine):
    """Each parameter is padded and cut into equal parts, one for each rank."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        if owner._overlap_allgather:
            self.unsettled = "overlap_allgather brings the weights together after the step"

    def trained(self) -> list[list[Any]]:
        return list(self.owner._working_param_groups.values())

    def gradients(self, parameters: list[Any]) -> None:
        return None

    def masters(self) -> Iterable[tuple[Any, Any]]:
        masters = self.owner.working_to_master_param
        return ((own, masters[id(own)]) for group in self.trained() for own in group)

    def pieces(self) -> list[Piece]:
        pieces = []
        for parameter, master in self.masters():
            start = int(self.owner.pid_to_grad_store[id(parameter)].local_rank) * len(master)
            size = min(len(master), math.prod(parameter.shape) - start)
            pieces.append(Piece(parameter, start, max(0, size), master))
        return pieces

    def declare(self, placements: Placements) -> None:
        owner = self.owner
        sharing = {group: _ranks_sharing(group) for group in owner.pg_to_param_list}
        for parameter, master in self.masters():
            ranks = sharing[owner.param_to_pg[parameter]]
            dtype = master.dtype if master.dtype != parameter.dtype else None
            placements.declare_pieces(parameter, parameter.shape, ranks, dtype)
            row = placements.rows.get(id(parameter))
            if row is not None and not any(axis.data_parallel for axis in row.mesh):
                placements.declare(parameter, Axis("dp", ranks, data_parallel=True))


def _ranks_sharing(groups: Any) -> list[int]:
    """Of a process group, or of the grid that several axes of a mesh span."""
    own = sys.modules["torch.distributed"].get_rank()
    ranks = [own]
    for group in groups if isinstance(groups, tuple) else [groups]:
        ranks = [rank + other - own for rank in ranks for other in ranks_of(group)]
    return ranks
