"""Numbers every rank's tensors, so that one array holds a step's values for the whole job.

A tensor is one parameter on one rank, be it a replica or a shard. Code refers to it by number.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracker.analysis.majority import group_by
from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import CommonTable, Parameter, Step, Table
from tracker.logs.parameter_rows import CommonRows, ParameterRows
from tracker.runners.probe.events import BaselineEvent

Tensors = NDArray[np.intp]

NEVER = np.iinfo(np.int64).max


class TensorIndex:
    def __init__(self, tables: dict[int, Table]) -> None:
        self.tables = dict(sorted(tables.items()))
        self.starts: dict[int, int] = {}  # each rank's first tensor
        self.ranks: list[int] = []  # each tensor's rank
        self._rank_lists: dict[bytes, list[int]] = {}
        for rank, table in self.tables.items():
            self.starts[rank] = len(self.ranks)
            self.ranks += [rank] * table.size

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, tensor: int) -> Parameter:
        rank = self.ranks[tensor]
        return self.tables[rank].parameters[tensor - self.starts[rank]]

    def common(self, tensor: int) -> Parameter:
        """Without its offset and its groups, which spares making those of its whole rank."""
        rank = self.ranks[tensor]
        return self.tables[rank].common.parameters[tensor - self.starts[rank]]

    def items(self) -> Iterator[tuple[int, Parameter]]:
        return enumerate(p for table in self.tables.values() for p in table.parameters)

    def values(self, of: Callable[[Parameter], Any], dtype: type) -> NDArray[Any]:
        """An array by tensor. `of` is given each `common` parameter once."""

        @cache
        def own(common: CommonTable) -> NDArray[Any]:
            return np.array(list(map(of, common.parameters)), dtype)

        return _joined([own(table.common) for table in self.tables.values()], dtype)

    def numbered(self, key: Callable[[Parameter], Hashable]) -> NDArray[np.int32]:
        """By tensor: a number that is the same for equal keys."""
        known: dict[Hashable, int] = {}
        return self.values(lambda one: known.setdefault(key(one), len(known)), np.int32)

    @cached_property
    def rank_array(self) -> NDArray[np.intp]:
        sizes = [table.size for table in self.tables.values()]
        return np.array(list(self.tables), np.intp).repeat(sizes)

    @cached_property
    def offsets(self) -> NDArray[np.int32]:
        """By tensor: a number that is the same for equal offsets."""
        known: dict[tuple[int, ...], int] = defaultdict(lambda: len(known) + 1)

        @cache
        def numbers(common: CommonRows, offsets_json: bytes) -> NDArray[np.int32]:
            own, offsets = np.zeros(len(common.rows), np.int32), ParameterRows(common, offsets_json)
            own[list(common.shards)] = list(map(known.__getitem__, offsets.offsets().values()))
            return own

        rows = (table.rows for table in self.tables.values())
        return _joined([numbers(one.common, one.offsets_json) for one in rows], np.int32)

    @cached_property
    def shards(self) -> NDArray[np.int64]:
        """By tensor: a number that is the same for the same part of the same parameter."""
        kinds = self.numbered(lambda one: (one.model, one.name, one.shape))
        return kinds.astype(np.int64) << 32 | self.offsets

    def ranks_of(self, tensors: Tensors) -> list[int]:
        """In order. Equal lists are one object, since most parameters have the same ranks."""
        ranks = self.rank_array[tensors]
        if (key := ranks.tobytes()) not in self._rank_lists:
            self._rank_lists[key] = sorted(set(ranks.tolist()))
        return self._rank_lists[key]

    def holders(self) -> dict[tuple[str, str], Tensors]:
        """By model and name, in the model's order: its tensor on each rank that has one."""
        found: dict[tuple[str, str], list[Tensors]] = defaultdict(list)
        for common, ranks in group_by(self.tables, lambda rank: self.tables[rank].common).items():
            starts = np.array([self.starts[rank] for rank in ranks], np.intp)
            for key, position in common.positions.items():
                found[key].append(starts + position)
        return {key: np.sort(np.concatenate(parts)) for key, parts in found.items()}

    def span(self, rank: int) -> slice:
        """A rank's part of an array by tensor."""
        start = self.starts[rank]
        return slice(start, start + self.tables[rank].size)

    def of_rank(self, rank: int) -> Iterator[tuple[int, Parameter]]:
        return enumerate(self.tables[rank].parameters, self.starts[rank])

    def find(self, rank: int, parameter: Parameter) -> int | None:
        """The tensor that has this parameter's model and name on a rank."""
        table = self.tables.get(rank)
        position = table.positions.get((parameter.model, parameter.name)) if table else None
        return None if position is None else self.starts[rank] + position

    def numbers_in(self, earlier: "TensorIndex") -> NDArray[np.intp]:
        """For each tensor, its number in an earlier index, or -1 if it is new."""
        old_numbers, old_positions = np.full(len(self), -1), cache(_old_positions)
        for rank in self.tables.keys() & earlier.tables.keys():
            old = old_positions(self.tables[rank].common, earlier.tables[rank].common)
            old_numbers[self.span(rank)] = np.where(old < 0, -1, old + earlier.starts[rank])
        return old_numbers


def _old_positions(table: CommonTable, earlier: CommonTable) -> NDArray[np.intp]:
    old_positions = np.full(len(table.parameters), -1)
    for position, parameter in enumerate(table.parameters):
        old = earlier.positions.get((parameter.model, parameter.name))
        if old is not None and earlier.parameters[old].shape == parameter.shape:
            old_positions[position] = old
    return old_positions


def _joined(arrays: list[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate(arrays) if arrays else np.zeros(0, dtype)


def alike(*keys: NDArray[Any]) -> list[NDArray[np.intp]]:
    """The positions that agree in all keys, as `group_by` orders them, without the single ones."""
    order = np.lexsort(keys)
    is_edge = np.zeros(len(order) + 1, bool)
    is_edge[[0, -1]] = True
    for key in keys:
        ordered = key[order]
        is_edge[1:-1] |= ordered[1:] != ordered[:-1]
    edges = np.flatnonzero(is_edge)
    several = np.flatnonzero(np.diff(edges) > 1)
    several = several[np.argsort(order[edges[several]])]
    return [order[start:end] for start, end in zip(edges[several], edges[several + 1], strict=True)]


def renumbered(values: NDArray[Any], old_numbers: NDArray[np.intp], fill: Any = 0) -> NDArray[Any]:
    """Moves values by tensor to a new index. New tensors get `fill`."""
    moved = np.full(len(old_numbers), fill, values.dtype)
    moved[old_numbers >= 0] = values[old_numbers[old_numbers >= 0]]
    return moved


def _by_tensor(
    array: Callable[[Step], ArrayLike | None], dtype: type
) -> cached_property[NDArray[Any]]:
    """A property that joins one of the ranks' arrays when it is first read."""

    def gather(snapshot: "Snapshot") -> NDArray[Any]:
        gathered: NDArray[Any] = np.zeros(len(snapshot.tensors), dtype)
        for rank in snapshot.detailed_ranks:
            if (values := array(snapshot.step.ranks[rank])) is not None:
                gathered[snapshot.tensors.span(rank)] = values
        return gathered

    return cached_property(gather)


class Snapshot:
    """One step's values by tensor."""

    present = _by_tensor(lambda step: None if step.digests is None else True, bool)
    digests = _by_tensor(lambda step: step.digests, np.uint64)
    norms = _by_tensor(lambda step: step.norms, np.float32)
    marks = _by_tensor(lambda step: step.gradients, np.uint16)  # see the probe's `gradient_marks`

    def __init__(self, tensors: TensorIndex, step: AlignedStep) -> None:
        self.tensors, self.step = tensors, step
        # Under a budget, some steps have no per-parameter arrays.
        self.detailed_ranks = [r for r, own in step.ranks.items() if own.event.digests is not None]


class History:
    """Each tensor's first and latest digest, when it first changed, and its first gradients."""

    def __init__(self) -> None:
        self.first = np.zeros(0, np.uint64)
        self.first_norms = np.zeros(0, np.float32)
        self.first_step = np.zeros(0, np.int64)  # NEVER until a digest has been seen
        self.constant = np.zeros(0, bool)  # all its values were the same at the start
        self.last = np.zeros(0, np.uint64)
        self.changed_at = np.zeros(0, np.int64)
        self.first_marks = np.zeros(0, np.uint64)  # of real gradients, side by side
        self.mark_count = np.zeros(0, np.int8)

    def renumber(self, old_numbers: NDArray[np.intp]) -> None:
        for name, values in vars(self).items():
            fill = NEVER if name in ("first_step", "changed_at") else 0
            setattr(self, name, renumbered(values, old_numbers, fill))

    def add_new(self, snapshot: Snapshot) -> Tensors:
        """Notes the tensors that are seen for the first time, and returns them."""
        new = snapshot.present & (self.first_step == NEVER)
        self.first[new] = self.last[new] = snapshot.digests[new]
        self.first_norms[new], self.first_step[new] = snapshot.norms[new], snapshot.step.number
        for rank, own in snapshot.step.ranks.items():
            event = own.event
            if isinstance(event, BaselineEvent) and event.constant and own.digests is not None:
                self.constant[np.add(event.constant, snapshot.tensors.starts[rank])] = True
        return np.flatnonzero(new)

    def update(self, snapshot: Snapshot) -> None:
        changed = snapshot.present & (snapshot.digests != self.last)
        self.changed_at[changed & (self.changed_at == NEVER)] = snapshot.step.number
        np.copyto(self.last, snapshot.digests, where=changed)
