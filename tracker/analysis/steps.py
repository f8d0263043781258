"""A rank's parameters and steps, with group numbers looked up and packed arrays decoded."""

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.logs.arrays import unpack
from tracker.logs.parameter_rows import CommonRows, ParameterRows
from tracker.runners.probe.events import ParameterRow, ParametersEvent, StepEvent

Ranks = tuple[int, ...]


@lru_cache(maxsize=4096)
def shared_ranks(ranks: Ranks) -> Ranks:
    """One object for equal lists, or each of n ranks would keep a list of all n."""
    return ranks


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


class Groups(NamedTuple):
    """The ranks with which a rank shares a parameter, as in `Parameter`."""

    ddp: Ranks
    mesh: tuple[Axis, ...]


class CommonTable:
    """What the tables of ranks have in common that hold replicas or equal shards of one model."""

    def __init__(self, common: CommonRows) -> None:
        # With no `offset`, `ddp` or `mesh`, in which those ranks differ.
        self.parameters = tuple(map(_without_groups, common.rows))
        self.positions = {(p.model, p.name): index for index, p in enumerate(self.parameters)}
        self.order = hash(tuple(self.positions))  # equal for the same names in the same order
        # Few rows differ in their groups: those that do, and which of them each position is like.
        distinct: dict[object, tuple[int, ParameterRow]] = {}
        self.grouping = [
            distinct.setdefault(_group_fields(row), (len(distinct), row))[0] for row in common.rows
        ]
        self.grouped_rows = [row for _, row in distinct.values()]

    @cached_property
    def names(self) -> frozenset[tuple[str, str]]:
        return frozenset(self.positions)

    @cached_property
    def unreadable(self) -> list[tuple[str, str]]:
        return [(p.model, p.name) for p in self.parameters if p.unreadable]

    @cached_property
    def skeleton(self) -> tuple[Parameter, ...]:
        """The rows without what a script may switch back and forth at every step."""
        return tuple(p if p.trainable else replace(p, trainable=True) for p in self.parameters)

    @cached_property
    def optimizers(self) -> set[tuple[int, int]]:
        """Each optimizer, with each `grouping` of its parameters."""
        held = zip(self.parameters, self.grouping, strict=True)
        return {(p.optimizer, grouping) for p, grouping in held if p.optimizer is not None}


_common_table = lru_cache(maxsize=64)(CommonTable)


def _without_groups(row: ParameterRow) -> Parameter:
    values = (getattr(row, name) for name in ParameterRow.__dataclass_fields__)
    parameter = Parameter(*(tuple(v) if type(v) is list else v for v in values))  # type: ignore
    parameter.ddp = parameter.mesh = ()
    return parameter


def _group_fields(row: ParameterRow) -> object:
    return row.ddp, *((one.name, one.ranks, one.placement, one.data_parallel) for one in row.mesh)


class Table:
    """A rank's parameters, in the order of the arrays in its steps.

    Thousands of ranks have millions of `parameters`, so what reads every rank's goes by `common`.
    """

    def __init__(self, rows: Sequence[ParameterRow] = (), groups: Iterable[Ranks] = ()) -> None:
        self.rows, self.groups = ParameterRows.of(rows), tuple(groups)
        self.common = _common_table(self.rows.common)
        self.positions, self.size = self.common.positions, len(self.common.parameters)
        self.groupings = list(map(self._groups_of, self.common.grouped_rows))

    @classmethod
    def from_event(cls, event: ParametersEvent) -> Self:
        return cls(event.rows, map(shared_ranks, map(tuple, event.groups)))

    def _groups_of(self, row: ParameterRow) -> Groups:
        mesh = (
            Axis(axis.name, self.groups[axis.ranks], axis.placement, bool(axis.data_parallel))
            for axis in row.mesh
        )
        return Groups(() if row.ddp is None else self.groups[row.ddp], tuple(mesh))

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(self.at(range(self.size)))

    def at(self, positions: Iterable[int]) -> list[Parameter]:
        """Positions beyond the table, which only a damaged log has, are left out."""
        found, offsets, common = [], self.rows.offsets(), self.common
        for at in (at for at in positions if at < self.size):
            found.append(parameter := Parameter.__new__(Parameter))
            parameter.__dict__ = vars(common.parameters[at]).copy()
            parameter.ddp, parameter.mesh = self.groupings[common.grouping[at]]
            parameter.offset = offsets.get(at)
        return found

    @property
    def axes(self) -> list[Axis]:
        """Of all its parameters' meshes."""
        return [axis for groups in self.groupings for axis in groups.mesh]

    def has_skeleton_of(self, other: "Table") -> bool:
        """Whether the two differ only in which parameters are trainable."""
        ours, theirs = (
            (one.common.skeleton, one.common.grouping, one.groupings, one.rows.offsets())
            for one in (self, other)
        )
        return ours == theirs

    @cached_property
    def _distributed_optimizers(self) -> set[int]:
        return {one for one, grouping in self.common.optimizers if any(self.groupings[grouping])}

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
    commons = {table.common for table in tables}
    found = ([name for _, name in table.positions if name in names] for table in commons)
    if all(len(own) == len(set(own)) for own in found):
        return phrases.listed(list(names))
    if len({model for model, _ in keys}) == 1:
        return f"{phrases.listed(list(names))} of {keys[0][0]}"
    return phrases.listed([f"{name} of {model}" for model, name in keys])


def _per_parameter(
    packed: Callable[["Step"], str | None], dtype: str
) -> cached_property[NDArray[Any] | None]:
    """A property that decodes one of a step's arrays when it is first read."""

    def decode(step: "Step") -> NDArray[Any] | None:
        if (text := packed(step)) is None:
            return None
        values = unpack(text, dtype)
        # They differ in length only where damage took the `parameters` event.
        return values if len(values) == step.table.size else None

    return cached_property(decode)


@dataclass(frozen=True, eq=False)
class Step:
    """A `step` event, or the `baseline` as step 0, with what was in force when it was written."""

    rank: int
    event: StepEvent
    table: Table
    # Each optimizer's settings: a dict per parameter group.
    settings: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    # For a thinned step: marks that still tell which gradients are absent, zero or not finite.
    earlier_gradients: str | None = None

    digests = _per_parameter(lambda step: step.event.digests, "<u8")
    norms = _per_parameter(lambda step: step.event.norms, "<f4")
    gradients = _per_parameter(lambda step: step.packed_gradients, "<u2")

    @property
    def packed_gradients(self) -> str | None:
        return self.earlier_gradients if self.event.gradients is None else self.event.gradients

    @property
    def gradients_digest(self) -> int | None:
        """Equal on ranks whose gradients are, whether or not their step is thinned."""
        if (marks := self.event.gradients) is None:
            return self.event.gradients_digest
        return zlib.crc32(unpack(marks, "u1").data)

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
