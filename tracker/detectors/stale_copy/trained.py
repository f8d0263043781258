"""What the trained weights were at some steps, fewer as the run goes on, and when steps ended."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import Parameter, Step, Table
from tracker.detectors.stale_copy.history import Moment

# Every step is kept up to here. Later ones lie this fraction of their number apart.
ALL_STEPS, WEIGHTS_SPACING, TIMES_SPACING = 128, 16, 1024
MAX_SNAPSHOTS = 512  # beyond it, a new table of parameters gets none of its own
MAX_RANKS = 16  # of more, one stands for all that hold the same layers

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Snapshot:
    """After a step, by the number of a parameter. What did not exist yet lies beyond the arrays."""

    step: int
    digests: NDArray[np.uint64]  # of the first rank that holds it
    norms: NDArray[np.float64]  # of the whole, over its shards


def whole_shape(parameter: Parameter) -> tuple[int, ...]:
    return tuple(parameter.full_shape or parameter.whole_shape or parameter.shape)


class TrainedWeights:
    def __init__(self) -> None:
        self.parameters: list[Parameter] = []  # as they were last described
        self._numbers: dict[tuple[str, str], int] = {}
        self._tables: dict[Table, tuple[Indices, NDArray[np.float64]]] = {}
        self._snapshots: list[Snapshot] = []
        self._latest: AlignedStep | Snapshot | None = None  # after the last of those
        self._table: Table | None = None
        self._times: list[float] = []
        self._steps: list[int] = []

    def see(self, step: AlignedStep) -> None:
        first, number = next(iter(step.ranks.values())), step.number
        if number:
            self._see_time(number, first.event.time)
        if first.event.digests is None:
            return
        last = self._snapshots[-1].step if self._snapshots else -1
        # A new table dates the step at which layers were unfrozen.
        is_new = first.table is not self._table and len(self._snapshots) < MAX_SNAPSHOTS
        if is_new and self._latest is not None:
            self._snapshots = self.snapshots()
        self._table, self._latest = first.table, step
        if is_new or number <= ALL_STEPS or number - last >= last // WEIGHTS_SPACING:
            self._snapshots.append(self._snapshot(step))
            self._latest = None

    def _see_time(self, number: int, time: float) -> None:
        steps = self._steps
        if len(steps) > 1 and steps[-1] - steps[-2] < steps[-2] // TIMES_SPACING:
            del steps[-1], self._times[-1]
        steps.append(number)
        self._times.append(time)

    def step_of(self, moment: Moment) -> int:
        """The one that was under way."""
        if moment.step:
            return moment.step
        done = bisect_right(self._times, moment.time)
        return self._steps[done - 1] + 1 if done else 1

    def before(self, step: int) -> Snapshot:
        return (self.between(0, step) or self.snapshots())[-1]

    def snapshots(self) -> list[Snapshot]:
        if isinstance(self._latest, AlignedStep):
            self._latest = self._snapshot(self._latest)
        return [*self._snapshots, self._latest] if self._latest else self._snapshots

    def between(self, first: int, last: int) -> list[Snapshot]:
        """The weights that the steps from `first` to `last` began with."""
        snapshots = self.snapshots()
        start = bisect_left(snapshots, first - 1, key=lambda one: one.step)
        return snapshots[start : bisect_left(snapshots, last, key=lambda one: one.step)]

    def _snapshot(self, step: AlignedStep) -> Snapshot:
        ranks = list(step.ranks.values())
        if len(ranks) > MAX_RANKS:
            ranks = list({_ends(own): own for own in reversed(ranks)}.values())[::-1]
        read = [(own, *self._index(own.table)) for own in ranks if own.digests is not None]
        count = len(self.parameters)
        digests, squares, shares = np.zeros(count, np.uint64), np.zeros(count), np.zeros(count)
        norms = np.zeros(count)
        if self._snapshots:  # a model that has left the table stays as it was
            last = self._snapshots[-1]
            digests[: len(last.digests)], norms[: len(last.norms)] = last.digests, last.norms
        for own, numbers, share in reversed(read):
            held = share > 0
            digests[numbers[held]] = own.digests[held]
            if own.norms is not None:
                squares[numbers] += np.square(own.norms, dtype=np.float64)
                shares[numbers] += share
        np.sqrt(squares / np.maximum(shares, 1e-30), out=norms, where=shares > 0)
        return Snapshot(step.number, digests, norms)

    def _index(self, table: Table) -> tuple[Indices, NDArray[Any]]:
        """The number of each of its parameters, and the share of the whole that the rank holds."""
        if table not in self._tables:
            if len(self._tables) > 4 * MAX_RANKS:
                self._tables.clear()
            numbers = []
            for one in table.parameters:
                numbers.append(self._numbers.setdefault((one.model, one.name), len(self._numbers)))
                self.parameters[numbers[-1] : numbers[-1] + 1] = [one]
            shares = [
                math.prod(p.shape) / max(1, math.prod(whole_shape(p))) for p in table.parameters
            ]
            self._tables[table] = np.array(numbers, np.intp), np.array(shares)
        return self._tables[table]


def _ends(step: Step) -> tuple[str, ...]:
    parameters = step.table.common.parameters
    return tuple(one.name for one in parameters[:1] + parameters[-1:])


def first_changes(snapshots: list[Snapshot], since: int, count: int) -> NDArray[np.float64]:
    """For each parameter, the first step that can have begun with a newer value than `since`."""
    found = np.full(count, np.inf)
    for at in range(len(snapshots) - 1, 0, -1):
        old, step = snapshots[0].digests, snapshots[at - 1].step + 2 if at > 1 else since + 1
        found[: len(old)][snapshots[at].digests[: len(old)] != old] = step
    return found


def drifts(snapshots: list[Snapshot], count: int) -> NDArray[np.float64]:
    """How far each one's norm has moved from the first of these, relative to its size."""
    found = np.zeros(count)
    for snapshot in snapshots[1:]:
        old = snapshots[0].norms
        new = snapshot.norms[: len(old)]
        with np.errstate(invalid="ignore"):
            np.fmax(found[: len(old)], abs(new - old) / np.maximum(new, old), out=found[: len(old)])
    return found
