"""Numbers every parameter of every rank, so that one array holds a step's values for all."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import Parameter, Table


class Named(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def name(self) -> str: ...


class Slots:
    """A slot is one parameter on one rank."""

    def __init__(self, tables: dict[int, Table]) -> None:
        self.tables = dict(sorted(tables.items()))
        self.starts: dict[int, int] = {}
        self.ranks: list[int] = []  # by slot
        for rank, table in self.tables.items():
            self.starts[rank] = len(self.ranks)
            self.ranks += [rank] * len(table.parameters)

    def __len__(self) -> int:
        return len(self.ranks)

    def __getitem__(self, slot: int) -> Parameter:
        rank = self.ranks[slot]
        return self.tables[rank].parameters[slot - self.starts[rank]]

    def items(self) -> Iterator[tuple[int, Parameter]]:
        for rank in self.tables:
            yield from self.of_rank(rank)

    def of_rank(self, rank: int) -> Iterator[tuple[int, Parameter]]:
        return enumerate(self.tables[rank].parameters, self.starts[rank])

    def find(self, rank: int, parameter: Named) -> int | None:
        """The slot of the parameter with this model and name on a rank."""
        table = self.tables.get(rank)
        position = table.positions.get((parameter.model, parameter.name)) if table else None
        return None if position is None else self.starts[rank] + position

    def origins(self, earlier: "Slots") -> NDArray[np.intp]:
        """For each slot, its number among the earlier ones, or -1 if it is new."""
        origins = np.full(len(self), -1)
        for rank in self.tables.keys() & earlier.tables.keys():
            for slot, parameter in self.of_rank(rank):
                was = earlier.find(rank, parameter)
                if was is not None and earlier[was].shape == parameter.shape:
                    origins[slot] = was
        return origins


def carried(values: NDArray[Any], origins: NDArray[np.intp], fresh: Any) -> NDArray[Any]:
    """Values by slot, in a new numbering."""
    moved = np.full(len(origins), fresh, values.dtype)
    moved[origins >= 0] = values[origins[origins >= 0]]
    return moved


class Frame:
    """One iteration's values by slot. Each array is decoded only if it is asked for."""

    def __init__(self, slots: Slots, step: AlignedStep) -> None:
        self.slots, self.step = slots, step
        self.detailed = [rank for rank, own in step.ranks.items() if "digests" in own.event]

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        present = np.zeros(len(self.slots), bool)
        for rank in self.detailed:
            if (values := self.step.ranks[rank].digests) is not None:
                start = self.slots.starts[rank]
                present[start : start + len(values)] = True
        return present

    @cached_property
    def digests(self) -> NDArray[np.uint64]:
        return self._gather("digests", np.uint64)

    @cached_property
    def norms(self) -> NDArray[np.float32]:
        return self._gather("norms", np.float32)

    @cached_property
    def marks(self) -> NDArray[np.uint16]:
        """Of the gradients; see `runners.probe.marks`."""
        return self._gather("gradients", np.uint16)

    def _gather(self, name: str, dtype: type) -> NDArray[Any]:
        gathered: NDArray[Any] = np.zeros(len(self.slots), dtype)
        for rank in self.detailed:
            if (values := getattr(self.step.ranks[rank], name)) is not None:
                start = self.slots.starts[rank]
                gathered[start : start + len(values)] = values
        return gathered
