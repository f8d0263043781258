"""Each rank's shard of each parameter, as sketches over the steps.

DTensors and flat partitions declare their places, and are put together here.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.steps import Parameter
from tracker.compare.recording import RankLog, Recording
from tracker.compare.sketch import Flags, Sketch, joined, stored_records
from tracker.runners.probe.sketches.definition import RECORD, matrix_shape, row_axes

WEIGHTS, GRADIENTS = 0, 1  # the first axis of a shard's sketch; the second is the step
STATES = 2  # from here on, the keys of the optimizer's state
START = (WEIGHTS, 0)

Key = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Shard:
    """What one rank holds under a name, or a whole DTensor or partitioned parameter."""

    row: Parameter
    ranks: tuple[int, ...]
    sketch: Sketch
    partial: frozenset[int] = frozenset()  # indices of steps whose gradient is a partial sum
    partition: tuple[int, ...] = ()  # the ranks whose flat ranges of it add up
    idle: frozenset[int] = frozenset()  # those among them that have no range


def shards_of(run: Recording, steps: Sequence[int], states: Sequence[str] = ()) -> list[Shard]:
    """By rank, and then in the model's order. `steps` starts with 0, or with a resume."""
    held = {rank: _rank_shards(rank, log, steps, states) for rank, log in run.ranks.items()}
    found = []
    for rank, own in held.items():
        for key, shard in own.items():
            if shard.partition:
                peers = [peer for peer in shard.partition if key in held.get(peer, ())]
                if peers[:1] == [rank]:
                    found.append(_summed([held[peer][key] for peer in peers]))
            elif shard.row.offset is None or shard.row.full_shape is None:
                found.append(shard)
            elif _may_lead(held, rank, key) and (peers := _peers(held, rank, key))[0] == rank:
                found.append(_whole([_reduced(held, held[peer][key], key) for peer in peers]))
    return found


def _rank_shards(
    rank: int, log: RankLog, steps: Sequence[int], states: Sequence[str]
) -> dict[Key, Shard]:
    recorded = {at: log.sketched[n] for at, n in enumerate(steps) if n in log.sketched}
    known: dict[Key, tuple[int, Parameter]] = {}  # each with its slot in the arrays
    partitions: dict[Key, tuple[int, ...]] = {}
    for table in dict.fromkeys(step.table for step in recorded.values()):
        for row in table.parameters:
            slot, first = known.get(key := (row.model, row.name), (len(known), None))
            # A second engine's pieces are declared only when it first steps.
            if first is None or (first.whole_shape is None and row.whole_shape is not None):
                known[key] = slot, row
                if row.partition is not None and row.partition < len(table.groups):
                    partitions[key] = table.groups[row.partition]
    # The last slot takes the records of parameters that have changed their shape.
    seen = np.zeros((len(known) + 1, STATES + len(states), len(steps)), bool)
    partial = np.zeros_like(seen[:, 0])
    records = np.zeros((*seen.shape, RECORD - 1), np.float32)

    def slot_of(row: Parameter) -> int:
        slot, first = known[row.model, row.name]
        return slot if (first.shape, first.whole_shape) == (row.shape, row.whole_shape) else -1

    def store(slots: NDArray[np.intp], packed: str | None, quantity: int, at: int) -> None:
        positions, stored = stored_records(packed)
        where = _at(slots, positions), quantity, at
        records[where], seen[where] = stored, True

    for at, step in recorded.items():
        rows, event = step.table.parameters, step.event
        slots = np.array([slot_of(row) for row in rows], np.intp)
        frozen = slots[[not row.trainable for row in rows]]
        if at:
            seen[frozen, GRADIENTS, at] = True
        if at and steps[at - 1] == step.number - 1:
            store(slots, event.prior_sketches, WEIGHTS, at - 1)
            idle = slots[[row.optimizer not in (None, *step.optimizers) for row in rows]]
            for same in (frozen, idle):
                records[same, WEIGHTS, at] = records[same, WEIGHTS, at - 1]
                seen[same, WEIGHTS, at] = seen[same, WEIGHTS, at - 1]
        store(slots, event.weight_sketches, WEIGHTS, at)
        store(slots, event.gradient_sketches, GRADIENTS, at)
        for quantity, name in enumerate(states, STATES):
            store(slots, (event.state_sketches or {}).get(name), quantity, at)
        seen[_at(slots, event.no_gradients), GRADIENTS, at] = True
        partial[_at(slots, event.partial_gradients), at] = True
    return {
        key: replace(
            _shard(row, rank, records[slot], seen[slot], partial[slot]),
            partition=partitions.get(key, ()),
        )
        for key, (slot, row) in known.items()
    }


def _shard(row: Parameter, rank: int, records: NDArray[Any], seen: Flags, partial: Flags) -> Shard:
    first = seen[WEIGHTS].argmax()  # a parameter that joins late is matched as it was then
    records[START], seen[START] = records[WEIGHTS, first], seen[WEIGHTS, first]
    if row.whole_shape is not None:
        row = replace(row, shape=tuple(row.whole_shape), flat=False)
    sketch = Sketch.from_records(matrix_shape(row.shape), records, seen | (0 in row.shape))
    return Shard(row, (rank,), sketch, frozenset(np.flatnonzero(partial).tolist()))


def _at(slots: NDArray[np.intp], positions: Any) -> NDArray[np.intp]:
    """A position lies beyond the table only where damage took a `parameters` event."""
    return np.append(slots, -1)[np.minimum(np.asarray(positions, np.intp), len(slots))]


def _summed(shards: list[Shard]) -> Shard:
    """Each rank has sketched its ranges in their places. One that has none has no sketch."""
    parts = [shard.sketch for shard in shards if shard.sketch.seen[START]]
    ranks = tuple(shard.ranks[0] for shard in shards)
    idle = frozenset(shard.ranks[0] for shard in shards if not shard.sketch.seen[START])
    return replace(shards[0], ranks=ranks, sketch=joined(parts or [shards[0].sketch]), idle=idle)


def _may_lead(held: dict[int, dict[Key, Shard]], rank: int, key: Key) -> bool:
    """False for most ranks, without the look at all of them that `_peers` takes."""
    axes = (axis for axis in held[rank][key].row.mesh if axis.placement.startswith("shard"))
    return not any(axis.ranks[0] < rank and key in held.get(axis.ranks[0], ()) for axis in axes)


def _peers(held: dict[int, dict[Key, Shard]], rank: int, key: Key) -> list[int]:
    """The ranks whose shards make one whole with this rank's."""
    peers = {rank}
    for axis, along in enumerate(held[rank][key].row.mesh):
        if along.placement.startswith("shard"):
            lines = [held[peer][key].row.mesh[axis : axis + 1] for peer in peers]
            ranks = (other for line in lines for found in line for other in found.ranks)
            peers = {other for other in ranks if key in held.get(other, ())}
    return sorted(peers)


def _reduced(held: dict[int, dict[Key, Shard]], shard: Shard, key: Key) -> Shard:
    """With its partial gradients summed, as the optimizer will sum them."""
    axes = [a for a in shard.row.mesh if a.placement == "replicate" and not a.data_parallel]
    if not shard.partial or not axes:
        return shard
    terms = [held[rank][key].sketch for rank in axes[-1].ranks if key in held.get(rank, ())]
    total, where = reduce(add, terms), (GRADIENTS, list(shard.partial))
    values, squares = shard.sketch.values.copy(), shard.sketch.squares.copy()
    values[where], squares[where] = total.values[where], total.squares[where]
    return replace(shard, sketch=replace(shard.sketch, values=values, squares=squares))


def _whole(shards: list[Shard]) -> Shard:
    first = shards[0].row
    full = first.full_shape or first.shape
    parts = [
        shard.sketch.placed(matrix_shape(full), *corner(shard.row, full))
        for shard in shards
        if shard.sketch.size
    ]
    sketch = joined(parts) if parts else shards[0].sketch
    ranks = tuple(shard.ranks[0] for shard in shards)
    return Shard(replace(first, shape=full), ranks, sketch)


def corner(shard: Parameter, full: tuple[int, ...]) -> Iterator[int | None]:
    """Its first row and first column in the whole matrix, where they run on without a break."""
    split, offset = row_axes(full), shard.offset or ()
    for axes in (range(split), range(split, len(full))):
        wide = next((axis for axis in axes if shard.shape[axis] > 1), axes.stop)
        unbroken = all(shard.shape[axis] == full[axis] for axis in axes if axis > wide)
        start = sum(offset[axis] * math.prod(full[axis + 1 : axes.stop]) for axis in axes)
        yield start if unbroken else None
