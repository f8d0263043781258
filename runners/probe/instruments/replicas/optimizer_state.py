"""Records digests of each optimizer's state, as an update finds it.

Before the update, a difference in the state is a cause. After it, it could be the mere effect of
different weights.
"""

from __future__ import annotations

import heapq
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

from ...checksums.dispatch import Replay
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


class _Entries:
    """An optimizer's state, in lists: a record for each value would keep the collector busy."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []  # None for a number
        self.positions: list[int] = []  # of the parameter that each belongs to
        self.columns: dict[tuple[str, bool], list[int]] = defaultdict(list)  # places in those
        self.numbers: dict[int, float] = {}  # counts of steps, by place

    def add(self, position: int, key: str, whole: bool, tensor: Any) -> None:
        self.columns[key, whole].append(len(self.tensors))
        self.tensors.append(tensor)
        self.positions.append(position)


class OptimizerStates(Instrument):
    name = "optimizer_state"

    def attach(self) -> None:
        self._budget = self.probe.instrument(Budget)
        self._replay = Replay()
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
        if not own:
            self._samples[number] = []
            return
        entries = self._entries(step, own)
        sizes = ((at, math.prod(rows[at].shape)) for at in dict.fromkeys(entries.positions))
        smallest = heapq.nsmallest(SAMPLE_PARAMETERS, sizes, key=itemgetter(1))
        self._samples[number] = chosen = within(smallest, SAMPLE_PARAMETERS, SAMPLE_VALUES)
        tensors, entries.tensors = entries.tensors, []
        digests = short_digests(tensors)
        read = then(partial(_by_key, entries, len(rows)), digests)
        if places := [n for n, position in enumerate(entries.positions) if position in chosen]:
            sample = then(lambda own: [own[place] for place in places], digests)
            step.event.state_sample = then(_joined, sample, step.event.state_sample)
        earlier = step.event.state_digests or {}
        step.event.state_digests = then(lambda old, new: {**old, number: new}, earlier, read)

    def _entries(self, step: Step, positions: list[int]) -> _Entries:
        entries = _Entries()
        states, is_engine = states_by_id(step.optimizer), isinstance(step.optimizer, Engine)
        pieces = self.probe.instrument(Pieces).of(step) if is_engine else {}
        for position in positions:
            held = step.parameters[position]
            piece = _whole_master(step.rows[position], pieces.get(position, [])) if pieces else None
            if piece is not None:
                held = piece.held
                entries.add(position, MASTER, True, piece.within(piece.buffer()))
            state, shape = states.get(id(held)), held.shape
            for key, tensor in state_tensors(state):
                is_alike = tensor.shape == shape
                own = piece.within(tensor) if piece and is_alike else tensor
                entries.add(position, key, is_alike or not tensor.dim(), own)
            if isinstance(state, dict) and isinstance(count := state.get("step"), (int, float)):
                entries.numbers[len(entries.tensors)] = count
                entries.add(position, "step", True, None)
        return entries

    def _read_sample(self, step: Step, positions: list[int]) -> None:
        tensors, parameters = [], step.parameters
        for holder in state_holders(step.optimizer):
            for position in positions:
                state = holder.state.get(parameters[position]) if position < len(parameters) else {}
                if isinstance(state, dict):
                    tensors += [value for value in state.values() if hasattr(value, "is_cpu")]
        digests = then(_digests, measure_state(tensors, self._replay))
        step.event.state_sample = then(_joined, digests, step.event.state_sample)


def _may_be_replica(row: ParameterRow) -> bool:
    """FSDP's and ZeRO's shards, experts and the partitions of master weights cannot be."""
    placements = row.mesh and {axis.placement for axis in row.mesh if axis.data_parallel}
    is_shard = bool(placements) and "replicate" not in placements
    return not (is_shard or row.local or row.partition is not None)


def _whole_master(row: ParameterRow, pieces: list[Piece]) -> Piece | None:
    is_whole = len(pieces) == 1 and pieces[0].size == math.prod(row.shape)
    return pieces[0] if row.master_dtype and is_whole else None


def _by_key(entries: _Entries, count: int, digests: array[int]) -> list[StateDigests]:
    digests, found = digests[:], []
    for place, number in entries.numbers.items():
        digests[place] = short_digest(number)
    for (key, whole), places in entries.columns.items():
        column = array("I", bytes(4 * count))
        for place in places:
            column[entries.positions[place]] = digests[place]
        found.append(StateDigests(key, whole, pack(column)))
    return found


def _joined(digests: Iterable[int], earlier: int | None) -> int:
    """In any order, since a load may change that of the keys."""
    return (sum(digests) + (earlier or 0)) % PRIME
