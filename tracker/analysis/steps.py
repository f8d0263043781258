"""The events about parameters and steps, as typed records."""

import binascii
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker.runners.probe.events import Event


def unpack(packed: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(binascii.a2b_base64(packed), dtype)


def number(value: float | str | None) -> float | None:
    """A logged number, which is a string when it is not finite."""
    return None if value is None else float(value)


@dataclass(frozen=True)
class Axis:
    """One dimension of a DTensor's mesh, as this rank sees it."""

    name: str
    ranks: tuple[int, ...]
    placement: str  # "replicate", "partial" or "shard:<dim>"
    data_parallel: bool = False


@dataclass(frozen=True)
class Parameter:
    """One row of a `parameters` event; docs/log-format.md explains the fields."""

    model: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    module: str = ""
    trainable: bool = True
    optimizer: int | None = None
    group: int | None = None
    ddp: tuple[int, ...] = ()
    mesh: tuple[Axis, ...] = ()
    full_shape: tuple[int, ...] | None = None
    offset: tuple[int, ...] | None = None
    aliases: tuple[str, ...] = ()
    tied: tuple[str, ...] = ()
    replaced: bool = False
    flat: bool = False
    local: bool = False
    unreadable: bool = False

    @classmethod
    def from_row(cls, row: dict[str, Any], groups: list[tuple[int, ...]]) -> Self:
        known: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in row.items()
            if key in cls.__dataclass_fields__
        }
        if "ddp" in row:
            known["ddp"] = groups[row["ddp"]]
        if "mesh" in row:
            known["mesh"] = tuple(
                Axis(**axis | {"ranks": groups[axis["ranks"]]}) for axis in row["mesh"]
            )
        return cls(**known)


@dataclass(frozen=True, eq=False)
class Table:
    """A rank's parameters, in the order of the arrays in its steps."""

    parameters: tuple[Parameter, ...] = ()

    @classmethod
    def from_event(cls, event: Event) -> Self:
        groups = [tuple(group) for group in event.get("groups", ())]
        return cls(tuple(Parameter.from_row(row, groups) for row in event["rows"]))

    @cached_property
    def positions(self) -> dict[tuple[str, str], int]:
        return {(p.model, p.name): index for index, p in enumerate(self.parameters)}

    @cached_property
    def unreadable(self) -> list[tuple[str, str]]:
        return [(p.model, p.name) for p in self.parameters if p.unreadable]

    @cached_property
    def skeleton(self) -> tuple[Parameter, ...]:
        """The rows without what a script may switch back and forth at every step."""
        return tuple(p if p.trainable else replace(p, trainable=True) for p in self.parameters)

    @cached_property
    def _distributed_optimizers(self) -> set[int]:
        held = (p.optimizer for p in self.parameters if p.ddp or p.mesh)
        return {optimizer for optimizer in held if optimizer is not None}

    def is_side_step(self, optimizers: list[int]) -> bool:
        """Whether a step left the distributed models alone, as a rank may do by itself."""
        distributed = self._distributed_optimizers
        return bool(distributed) and distributed.isdisjoint(optimizers)


@dataclass(frozen=True, eq=False)
class Step:
    """A `step` event, or the `baseline` as step 0, with what was in force when it was written."""

    rank: int
    event: Event
    table: Table
    # Each optimizer's settings: a dict per parameter group.
    settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return int(self.event["step"])

    @property
    def loss(self) -> float | None:
        return number(self.event.get("loss"))

    @property
    def overflow(self) -> bool | None:
        """None without a gradient scaler."""
        return self.event.get("overflow")

    @property
    def optimizers(self) -> list[int]:
        """Those that stepped or were skipped."""
        return list(self.event.get("optimizers", (0,)))

    def rates(self, optimizer: int) -> list[float | str | None]:
        """The learning rate of each group of an optimizer that stepped, as it was logged."""
        if "lrs" in self.event:
            return list(self.event["lrs"].get(str(optimizer), ()))
        return [self.event.get("lr")]

    @cached_property
    def digests(self) -> NDArray[np.uint64] | None:
        return self._array("digests", "<u8")

    @cached_property
    def norms(self) -> NDArray[np.float32] | None:
        return self._array("norms", "<f4")

    @cached_property
    def gradients(self) -> NDArray[np.uint16] | None:
        """A mark per parameter; see `runners.probe.marks`."""
        return self._array("gradients", "<u2")

    def _array(self, key: str, dtype: str) -> NDArray[Any] | None:
        if key not in self.event:
            return None
        values = unpack(self.event[key], dtype)
        # They differ in length only where damage took the `parameters` event.
        return values if len(values) == len(self.table.parameters) else None
