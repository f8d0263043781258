"""Follows, for each parameter, the steps in a row at which no rank had a gradient for it."""

from collections import defaultdict
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.state import AlignedStep
from tracker.analysis.steps import CommonTable, Step
from tracker.runners.probe.checksums.gradient_marks import REAL, ZERO

Mask = NDArray[np.bool_]

MIN_RANKS = 8  # of those with the same parameters, that are read before an absence is believed

_STREAK = np.dtype(
    [
        ("since", np.int64),  # its first step
        ("steps", np.int64),
        ("idle_since", np.int64),  # the first of the last steps with no rate and no gradient, or 0
        ("is_zero", bool),  # the last gradient was there, and all zeros
        ("began", np.int64),  # the first step with a gradient, or 0
        ("gaps", np.int64),  # the steps of earlier streaks since then
        ("longest", np.int64),  # of those streaks
    ]
)


@dataclass(frozen=True, eq=False)
class _Layout:
    """A table's rows as arrays. Ranks with the same rows share one."""

    numbers: NDArray[np.intp]
    optimizers: NDArray[np.intp]  # -1 for none
    trainable: Mask


class Streaks:
    """A parameter is known by its model and name, so that all its shards and replicas are one."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, str], int] = {}
        self.values = np.zeros(0, _STREAK)
        self._layouts: WeakKeyDictionary[CommonTable, _Layout] = WeakKeyDictionary()
        # After a step at which all learned: its layouts, with their optimizers and positions.
        self._all_learning: dict[_Layout, tuple[list[int], NDArray[np.intp]]] = {}

    def see(self, step: AlignedStep) -> None:
        alike: dict[_Layout, list[Step]] = defaultdict(list)
        for own in step.ranks.values():
            if own.overflow or own.packed_gradients is None:
                return
            alike[self._layout(own.table.common)].append(own)
        if not all(self._still_learns(layout, ranks[0]) for layout, ranks in alike.items()):
            self._read(step.number, alike)

    def _still_learns(self, layout: _Layout, step: Step) -> bool:
        """Most steps of most jobs, cheaply."""
        optimizers, positions = self._all_learning.get(layout, (None, None))
        marks = step.gradients if optimizers == step.optimizers else None
        return marks is not None and bool(marks[positions].min(initial=REAL) > ZERO)

    def _read(self, step: int, alike: dict[_Layout, list[Step]]) -> None:
        due, learns, is_zero, frozen, idle = np.zeros((5, len(self.values)), bool)
        self._all_learning, wanted = {}, {}
        for layout, ranks in alike.items():
            # Without an update, what starts at zero keeps the layers behind it at zero too.
            stepped = [one for one in ranks[0].optimizers if set(ranks[0].rates(one)) != {0}]
            held = np.zeros(len(layout.numbers), bool)
            for optimizer in stepped:
                held |= layout.optimizers == optimizer
            if (marks := _highest_marks(ranks, held & layout.trainable)) is None:
                return
            due[layout.numbers[held & layout.trainable]] = True
            frozen[layout.numbers[held & ~layout.trainable]] = True
            learns[layout.numbers[held & (marks > ZERO)]] = True
            is_zero[layout.numbers[marks == ZERO]] = True
            if stepped == ranks[0].optimizers:
                wanted[layout] = stepped, np.flatnonzero(held & layout.trainable)
            else:
                idle[layout.numbers[layout.trainable & ~held & (marks <= ZERO)]] = True
        if learns.any():
            self._add(step, learns, due & ~learns, frozen & ~due, is_zero)
            if not self.values["steps"].any():
                self._all_learning = wanted
        # Such steps are no evidence, but a streak that follows them began with them.
        since = self.values["idle_since"]
        since[idle & (since == 0)] = step
        since[~idle] = 0

    def _add(self, step: int, learns: Mask, lacks: Mask, frozen: Mask, is_zero: Mask) -> None:
        values = self.values
        steps, began = values["steps"], values["began"]
        if steps.any():
            is_back = learns & (began > 0)
            values["gaps"][is_back] += steps[is_back]
            values["longest"][is_back] = np.maximum(values["longest"], steps)[is_back]
            steps[learns | frozen] = 0
        began[learns & (began == 0)] = step
        if lacks.any():
            begins, idle_since = lacks & (steps == 0), values["idle_since"]
            values["since"][begins] = np.where(idle_since, idle_since, step)[begins]
            values["is_zero"][lacks] = is_zero[lacks]
            steps += lacks

    def _layout(self, table: CommonTable) -> _Layout:
        if (layout := self._layouts.get(table)) is None:
            rows, known = table.parameters, self.numbers
            arrays = (
                np.array([known.setdefault((p.model, p.name), len(known)) for p in rows], np.intp),
                np.array([-1 if p.optimizer is None else p.optimizer for p in rows], np.intp),
                np.array([p.trainable for p in rows], bool),
            )
            self.values = np.append(self.values, np.zeros(len(known) - len(self.values), _STREAK))
            same = (
                one
                for one in set(self._layouts.values())
                if all(map(np.array_equal, vars(one).values(), arrays))
            )
            layout = self._layouts[table] = next(same, None) or _Layout(*arrays)
        return layout


def _highest_marks(ranks: list[Step], wanted: Mask) -> NDArray[np.uint16] | None:
    """A shard may be empty or all zeros, so ranks are read until each has shown a gradient."""
    marks = np.zeros(len(wanted), np.uint16)
    for read, own in enumerate(ranks, 1):
        if read > 1 and own.packed_gradients == ranks[0].packed_gradients:  # as under DDP
            continue
        if own.gradients is None:
            return None
        np.maximum(marks, own.gradients, out=marks)
        open_marks = marks == ZERO if read >= MIN_RANKS else marks <= ZERO
        if not (open_marks & wanted).any():
            break
    return marks
