"""Numbers every rank's tensors, so that one array holds a step's values for the whole job.

A tensor is one parameter on one rank, be it a replica or a shard. Code refers to it by number.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import Parameter, Step, Table
from tracker.runners.probe.events import BaselineEvent

NEVER = np.iinfo(np.int64).max


class TensorIndex:
    def __init__(self, tables: dict[int, Table]) -> None:
        self.tables = dict(sorted(tables.items()))
        self.starts: dict[int, int] = {}  # each rank's first tensor
        self.ranks: list[int] = []  # each tensor's rank
        for rank, table in self.tables.items():
            self.starts[rank] = len(self.ranks)
            self.ranks += [rank] * len(table.parameters)

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, tensor: int) -> Parameter:
        rank = self.ranks[tensor]
        return self.tables[rank].parameters[tensor - self.starts[rank]]

    def items(self) -> Iterator[tuple[int, Parameter]]:
        return enumerate(p for table in self.tables.values() for p in table.parameters)

    def span(self, rank: int) -> slice:
        """A rank's part of an array by tensor."""
        start = self.starts[rank]
        return slice(start, start + len(self.tables[rank].parameters))

    def of_rank(self, rank: int) -> Iterator[tuple[int, Parameter]]:
        return enumerate(self.tables[rank].parameters, self.starts[rank])

    def find(self, rank: int, parameter: Parameter) -> int | None:
        """The tensor that has this parameter's model and name on a rank."""
        table = self.tables.get(rank)
        position = table.positions.get((parameter.model, parameter.name)) if table else None
        return None if position is None else self.starts[rank] + position

    def numbers_in(self, earlier: "TensorIndex") -> NDArray[np.intp]:
        """For each tensor, its number in an earlier index, or -1 if it is new."""
        old_numbers = np.full(len(self), -1)
        for rank in self.tables.keys() & earlier.tables.keys():
            for tensor, parameter in self.of_rank(rank):
                old = earlier.find(rank, parameter)
                if old is not None and earlier[old].shape == parameter.shape:
                    old_numbers[tensor] = old
        return old_numbers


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

    def add_new(self, snapshot: Snapshot) -> list[int]:
        """Notes the tensors that are seen for the first time, and returns them."""
        new = snapshot.present & (self.first_step == NEVER)
        self.first[new] = self.last[new] = snapshot.digests[new]
        self.first_norms[new], self.first_step[new] = snapshot.norms[new], snapshot.step.number
        for rank, own in snapshot.step.ranks.items():
            event = own.event
            if isinstance(event, BaselineEvent) and event.constant and own.digests is not None:
                self.constant[np.add(event.constant, snapshot.tensors.starts[rank])] = True
        return np.flatnonzero(new).tolist()

    def update(self, snapshot: Snapshot) -> None:
        changed = snapshot.present & (snapshot.digests != self.last)
        self.changed_at[changed & (self.changed_at == NEVER)] = snapshot.step.number
        self.last[changed] = snapshot.digests[changed]
