"""Records digests of each optimizer's state, as an update finds it.

Before the update, a difference in the state is a cause. After it, it could be the mere effect of
different weights.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from ...core import Instrument, Step
from ...device.readback import then
from ...events import ParameterRow, StateDigests
from ...log import pack
from ...models.optimizers import Engine
from ...models.pieces import Piece
from ...models.state import state_holders, state_tensors, states_by_id
from ..budget.thinning import Budget
from ..training.pieces import Pieces
from .readings import (
    PRIME,
    SAMPLED_STEPS,
    last_full_reading,
    measure_state,
    short_digest,
    short_digests,
    within,
)

MASTER = "master weights"  # the key under which an engine's count as state
SAMPLE_PARAMETERS, SAMPLE_VALUES = 2, 1 << 16

_digests = attrgetter("digests")


class _Entry(NamedTuple):
    position: int
    key: str
    whole: bool
    value: Any  # a tensor, or a count of steps


class OptimizerStates(Instrument):
    name = "optimizer_state"

    def attach(self) -> None:
        self._budget = self.probe.instrument(Budget)
        self.on_rank()

    def on_rank(self) -> None:
        self.probe.set_idle(self, self.probe.log.world_size < 2)
        # By optimizer: the last full reading, and the positions that are read at every step.
        self._read_at: dict[int, int] = {}
        self._samples: dict[int, list[int]] = {}

    def before_update(self, step: Step) -> None:
        number, due = step.optimizer_number, last_full_reading(step.number)
        is_due, self._read_at[number] = self._read_at.get(number) != due, due
        if not is_due and step.number > SAMPLED_STEPS:
            return
        if step.is_written or not self._budget.measures(step):
            return
        if is_due:
            with self._budget.timing():
                self._read_all(step)
        elif sample := self._samples.get(number):
            self._read_sample(step, sample)

    def _read_all(self, step: Step) -> None:
        number, rows = step.optimizer_number, step.rows
        own = [at for at in step.held if rows[at].optimizer == number and _may_be_replica(rows[at])]
        entries = list(self._entries(step, own)) if own else []
        sizes = {one.position: math.prod(rows[one.position].shape) for one in entries}
        smallest = sorted(sizes.items(), key=lambda entry: entry[1])
        self._samples[number] = within(smallest, SAMPLE_PARAMETERS, SAMPLE_VALUES)
        if not own:
            return
        tensors = [None if isinstance(one.value, (int, float)) else one.value for one in entries]
        kept = [one._replace(value=None) if hasattr(one.value, "shape") else one for one in entries]
        digests = short_digests(tensors)
        read = then(partial(_by_key, kept, len(rows)), digests)
        if places := [n for n, one in enumerate(kept) if one.position in self._samples[number]]:
            sample = then(lambda own: [own[place] for place in places], digests)
            step.event.state_sample = then(_joined, sample, step.event.state_sample)
        earlier = step.event.state_digests or {}
        step.event.state_digests = then(lambda old, new: {**old, number: new}, earlier, read)

    def _entries(self, step: Step, positions: list[int]) -> Iterator[_Entry]:
        states, is_engine = states_by_id(step.optimizer), isinstance(step.optimizer, Engine)
        pieces = self.probe.instrument(Pieces).of(step) if is_engine else {}
        for position in positions:
            held = step.parameters[position]
            piece = _whole_master(step.rows[position], pieces.get(position, []))
            if piece is not None:
                held = piece.held
                yield _Entry(position, MASTER, True, piece.within(piece.buffer()))
            state = states.get(id(held))
            for key, tensor in state_tensors(state):
                is_alike = tensor.shape == held.shape
                own = piece.within(tensor) if piece and is_alike else tensor
                yield _Entry(position, key, is_alike or not tensor.dim(), own)
            if isinstance(state, dict) and isinstance(count := state.get("step"), (int, float)):
                yield _Entry(position, "step", True, count)

    def _read_sample(self, step: Step, positions: list[int]) -> None:
        tensors, parameters = [], step.parameters
        for holder in state_holders(step.optimizer):
            for position in positions:
                state = holder.state.get(parameters[position]) if position < len(parameters) else {}
                if isinstance(state, dict):
                    tensors += [value for value in state.values() if hasattr(value, "is_cpu")]
        digests = then(_digests, measure_state(tensors))
        step.event.state_sample = then(_joined, digests, step.event.state_sample)


def _may_be_replica(row: ParameterRow) -> bool:
    """FSDP's and ZeRO's shards, experts and the partitions of master weights cannot be."""
    placements = {axis.placement for axis in row.mesh if axis.data_parallel}
    is_shard = bool(placements) and "replicate" not in placements
    return not (is_shard or row.local or row.partition is not None)


def _whole_master(row: ParameterRow, pieces: list[Piece]) -> Piece | None:
    is_whole = len(pieces) == 1 and pieces[0].size == math.prod(row.shape)
    return pieces[0] if row.master_dtype and is_whole else None


def _by_key(entries: list[_Entry], count: int, digests: array[int]) -> list[StateDigests]:
    columns: dict[tuple[str, bool], array[int]] = {}
    for (position, key, whole, number), digest in zip(entries, digests):
        if (key, whole) not in columns:
            columns[key, whole] = array("I", bytes(4 * count))
        columns[key, whole][position] = digest if number is None else short_digest(number)
    return [StateDigests(key, whole, pack(column)) for (key, whole), column in columns.items()]


def _joined(digests: Iterable[int], earlier: int | None) -> int:
    """In any order, since a load may change that of the keys."""
    return (sum(digests) + (earlier or 0)) % PRIME
