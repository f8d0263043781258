"""Tells which parameters this rank records norms of, so that they sum rightly over the ranks."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from ...core import Instrument, Step
from ...events import ParameterRow
from ...models.placement import Placements
from .pieces import Pieces


class OwnShards(Instrument):
    """It records nothing itself."""

    name = "own_shards"

    _placements: Placements | None = None
    _rows: Sequence[ParameterRow] | None = None  # that the rest is for
    _is_replica = False
    _in_flat: dict[int, list[int]]
    _trained: dict[int, list[int]]  # by optimizer
    _empty: dict[int, list[int]]
    _by_id: dict[int, list[int]]
    _positions: dict[int, tuple[list[int], list[int]]]  # the last of `positions_of`, by first id

    def on_modules(self, modules: list[Any], placements: Placements) -> None:
        self._placements, self._rows = placements, None

    def trained(self, step: Step) -> list[int]:
        """The positions that the optimizer trains; none if lower ranks have all the same."""
        rows = step.rows
        if rows is not self._rows:
            self._rows, self._in_flat, self._trained, self._empty = rows, {}, {}, {}
            self._by_id, self._positions = {}, {}
            groups = self._placements.groups if self._placements else []
            self._is_replica = bool(groups) and all(
                _is_replica(row, groups, self.probe.log.rank or 0) for row in rows if row.trainable
            )
            # A flat parameter stands for several rows.
            for at, pieces in self.probe.instrument(Pieces).of(step).items() if step.flat else ():
                self._in_flat.setdefault(id(pieces[0].parameter), []).append(at)
        if (number := step.optimizer_number) not in self._trained:
            held = () if self._is_replica else step.held
            self._trained[number] = [at for at in held if rows[at].trainable]
        return self._trained[number]

    def empty(self, step: Step, in_pieces: Container[int] | None = None) -> list[int]:
        """Those of which it has no values, or no piece. Their norms are 0, whatever the rest's."""
        rows = ((at, step.rows[at]) for at in self.trained(step))
        if in_pieces is not None:
            return [at for at, row in rows if row.partition is not None and at not in in_pieces]
        if (number := step.optimizer_number) not in self._empty:
            self._empty[number] = [at for at, r in rows if 0 in r.shape and _is_readable_shard(r)]
        return self._empty[number]

    def positions_of(self, step: Step, ids: list[int]) -> list[int]:
        """Of parameters as the script knows them. Ask after `trained`."""
        if (known := self._positions.get(ids[0])) is None or known[0] != ids:
            if not self._by_id:
                self._by_id = {id(one): [at] for at, one in enumerate(step.parameters)}
                self._by_id.update(self._in_flat)
            positions = [at for key in ids for at in self._by_id.get(key, ())]
            if len(self._positions) > len(step.rows) // len(ids) + 1:
                self._positions.clear()
            known = self._positions[ids[0]] = ids, positions
        return known[1]


def _is_replica(row: ParameterRow, groups: list[list[int]], rank: int) -> bool:
    # With no optimizer here, the ranks may each update a share and then exchange them.
    if row.optimizer is None or row.partition is not None:
        return False
    replicas = [row.ddp, *(axis.ranks for axis in row.mesh if axis.placement == "replicate")]
    return any(group is not None and groups[group][0] < rank for group in replicas)


def _is_readable_shard(row: ParameterRow) -> bool:
    return not row.unreadable and any(axis.placement.startswith("shard") for axis in row.mesh)
