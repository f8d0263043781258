"""A rank's parameters and steps, with group numbers looked up and packed arrays decoded."""

import binascii
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.runners.probe.events import ParameterRow, ParametersEvent, StepEvent

Ranks = tuple[int, ...]


def unpack(packed: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(binascii.a2b_base64(packed), dtype)


@dataclass(frozen=True)
class Axis:
    """One dimension of a DTensor's mesh, as this rank sees it."""

    name: str
    ranks: Ranks
    placement: str  # "replicate", "partial" or "shard:<dim>"
    data_parallel: bool = False


@dataclass(unsafe_hash=True)
class Parameter(ParameterRow):
    """A row that is hashable, and holds ranks where the log holds a position in `groups`."""

    shape: tuple[int, ...]
    full_shape: tuple[int, ...] | None = None
    offset: tuple[int, ...] | None = None
    ddp: Ranks = ()  # type: ignore[assignment]
    mesh: tuple[Axis, ...] = ()  # type: ignore[assignment]

    @classmethod
    def from_row(cls, row: ParameterRow, groups: Sequence[Ranks]) -> Self:
        values = (getattr(row, name) for name in ParameterRow.__dataclass_fields__)
        parameter = cls(*(tuple(v) if type(v) is list else v for v in values))  # type: ignore
        parameter.ddp = () if row.ddp is None else groups[row.ddp]
        parameter.mesh = tuple(
            Axis(axis.name, groups[axis.ranks], axis.placement, bool(axis.data_parallel))
            for axis in row.mesh
        )
        return parameter


@dataclass(frozen=True, eq=False)
class Table:
    """A rank's parameters, in the order of the arrays in its steps."""

    parameters: tuple[Parameter, ...] = ()
    groups: Sequence[Ranks] = ()  # the very objects that the parameters' `ddp` and `mesh` hold

    @classmethod
    def from_event(cls, event: ParametersEvent) -> Self:
        groups = [tuple(group) for group in event.groups]
        return cls(tuple(Parameter.from_row(row, groups) for row in event.rows), groups)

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

    def at(self, positions: Iterable[int]) -> list[Parameter]:
        """Positions beyond the table, which only a damaged log has, are left out."""
        return [self.parameters[n] for n in positions if n < len(self.parameters)]

    def is_side_step(self, optimizers: list[int]) -> bool:
        """Whether a step left the distributed models alone, as a rank may do by itself."""
        distributed = self._distributed_optimizers
        return bool(distributed) and distributed.isdisjoint(optimizers)


def parameter_names(parameters: Iterable[Parameter]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(parameter.name for parameter in parameters))


def describe_parameters(parameters: Iterable[Parameter], tables: Iterable[Table]) -> str:
    """`a and b`, or `a and b of Critic` where a rank has another model with one of these names."""
    keys = list(dict.fromkeys((parameter.model, parameter.name) for parameter in parameters))
    names = dict.fromkeys(name for _, name in keys)
    found = ([name for _, name in table.positions if name in names] for table in set(tables))
    if all(len(own) == len(set(own)) for own in found):
        return phrases.listed(list(names))
    if len({model for model, _ in keys}) == 1:
        return f"{phrases.listed(list(names))} of {keys[0][0]}"
    return phrases.listed([f"{name} of {model}" for model, name in keys])


def _per_parameter(
    packed: Callable[[StepEvent], str | None], dtype: str
) -> cached_property[NDArray[Any] | None]:
    """A property that decodes one of a step's arrays when it is first read."""

    def decode(step: "Step") -> NDArray[Any] | None:
        if (text := packed(step.event)) is None:
            return None
        values = unpack(text, dtype)
        # They differ in length only where damage took the `parameters` event.
        return values if len(values) == len(step.table.parameters) else None

    return cached_property(decode)


@dataclass(frozen=True, eq=False)
class Step:
    """A `step` event, or the `baseline` as step 0, with what was in force when it was written."""

    rank: int
    event: StepEvent
    table: Table
    # Each optimizer's settings: a dict per parameter group.
    settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)

    digests = _per_parameter(lambda event: event.digests, "<u8")
    norms = _per_parameter(lambda event: event.norms, "<f4")
    gradients = _per_parameter(lambda event: event.gradients, "<u2")

    @property
    def number(self) -> int:
        return self.event.step

    @property
    def loss(self) -> float | None:
        return self.event.loss

    @property
    def finite_loss(self) -> float | None:
        loss = self.event.loss
        return loss if loss is not None and math.isfinite(loss) else None

    @property
    def has_non_finite_loss(self) -> bool:
        return self.event.loss is not None and not math.isfinite(self.event.loss)

    @property
    def overflow(self) -> bool | None:
        """None without a gradient scaler."""
        return self.event.overflow

    @property
    def optimizers(self) -> list[int]:
        """Those that stepped or were skipped."""
        return [0] if self.event.optimizers is None else self.event.optimizers

    def rates(self, optimizer: int) -> list[float | None]:
        """The learning rate of each group of an optimizer that stepped."""
        return [self.event.lr] if self.event.lrs is None else self.event.lrs.get(optimizer, [])
