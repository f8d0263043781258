"""How adapters and backends say where a parameter's replicas and shards are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable, NamedTuple

from ..events import MeshAxis, ParameterRow


class Axis(NamedTuple):
    """Ranks that each hold a replica of a parameter, or each a shard of it."""

    name: str
    ranks: Sequence[int]
    placement: str = "replicate"
    data_parallel: bool = False


class FlatSlices(NamedTuple):
    """Flat slices that this rank holds of the user's parameters, in place of one parameter."""

    read: Callable[[Any], list[Any]]  # given that parameter, of which it keeps nothing
    names: list[str] | None = None  # within its module; None for one slice under its own name
    shapes: Sequence[Sequence[int]] = ()  # of the parameters that `names` names


class Placements:
    """Fills in the rows of a table. Lists of ranks are stored once, in `groups`."""

    def __init__(self, rows: dict[int, ParameterRow]) -> None:
        # Each of these is by the id of a parameter.
        self.rows = rows
        self.slices: dict[int, FlatSlices] = {}
        self.in_flat_buffers: set[int] = set()
        self._groups: dict[tuple[int, ...], int] = {}

    @property
    def groups(self) -> list[list[int]]:
        return [list(group) for group in self._groups]

    def group(self, ranks: Iterable[int]) -> int:
        """Their position in `groups`."""
        return self._groups.setdefault(tuple(sorted(ranks)), len(self._groups))

    def mesh(self, axes: Iterable[Axis]) -> list[MeshAxis]:
        return [
            MeshAxis(name=name, ranks=self.group(ranks), placement=placement, data_parallel=is_data)
            for name, ranks, placement, is_data in axes
        ]

    def declare(
        self, parameter: Any, *axes: Axis, tied: Sequence[str] = (), local: bool = False
    ) -> None:
        """What a framework knows of a parameter. `tied` and `local` are as in `ParameterRow`."""
        if (row := self.rows.get(id(parameter))) is None:
            return
        if mesh := self.mesh(axis for axis in axes if len(axis.ranks) > 1):
            row.mesh = [*row.mesh, *mesh]
        # A framework's names for a tie replace the registry's: they are the same on every stage.
        row.tied, row.local = tied or row.tied, local or row.local

    def declare_flat(
        self, parameter: Any, slices: FlatSlices | None = None, is_sliced: bool = True
    ) -> None:
        """It lives in a flat buffer. Give `slices` unless the parameter is itself the slice."""
        if (row := self.rows.get(id(parameter))) is None:
            return
        row.flat = is_sliced
        self.in_flat_buffers.add(id(parameter))
        if slices is not None:
            self.slices[id(parameter)] = slices

    def declare_pieces(
        self, parameter: Any, shape: Sequence[int], ranks: Sequence[int] = (), master: Any = None
    ) -> None:
        """It is updated in `Piece`s, which these ranks' make a whole of this shape.

        Without `ranks`, this rank's alone do. `master` is the dtype of its master weights, if any.
        """
        if (row := self.rows.get(id(parameter))) is None:
            return
        row.whole_shape = list(shape)
        row.partition = self.group(ranks) if len(ranks) > 1 else None
        row.master_dtype = None if master is None else str(master).removeprefix("torch.")
