"""Finds copies that nothing declares: by equal values, equal updates and equal gradients."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.topology.bonds import Basis, Bond, classes_of
from tracker.analysis.topology.history import History
from tracker.analysis.topology.slots import Frame, Slots, carried
from tracker.runners.probe.gradient_marks import REAL

PROVING_UPDATES = 3
PROVING_VALUES = 64  # an optimizer that uses signs alone moves a few values alike by chance
GRADIENT_STEPS = 3
LAST_GRADIENT_STEP = 32


def namesakes(slots: Slots, among: Iterable[int]) -> list[list[int]]:
    """The slots, grouped by the piece of a parameter that they hold."""
    groups: dict[object, list[int]] = defaultdict(list)
    for slot in among:
        parameter = slots[slot]
        if 0 not in parameter.shape:
            groups[parameter.model, parameter.name, parameter.shape, parameter.offset].append(slot)
    return [group for group in groups.values() if len(group) > 1]


def candidates(groups: Sequence[list[int]], history: History) -> Iterator[Bond]:
    for group in groups:
        for equal in classes_of(group, history.first):
            if len(equal) > 1:
                yield Bond(equal, Basis.CANDIDATE)


def counts_as_proof(bond: Bond, frame: Frame) -> bool:
    """Count an update that changed all of a bond's slots alike, though not by equal gradients.

    Weight decay alone proves nothing: it moves idle shards and experts alike too.
    """
    parameters = [frame.slots[slot] for slot in bond.slots]
    from_elsewhere = any(parameter.optimizer is None for parameter in parameters)
    if from_elsewhere or frame.marks[list(bond.slots)].max() >= REAL:
        bond.updates += 1
    return bond.updates >= max(PROVING_UPDATES, PROVING_VALUES / math.prod(parameters[0].shape))


class EqualGradients:
    """Slots that began with different values, and are given the same gradients step after step."""

    def __init__(self) -> None:
        self._trail = np.zeros(0, np.uint64)  # each slot's first real marks, side by side
        self._count = np.zeros(0, np.int8)

    def renumber(self, origins: NDArray[np.intp]) -> None:
        self._trail = carried(self._trail, origins, 0)
        self._count = carried(self._count, origins, 0)

    def see(self, frame: Frame, history: History) -> Iterator[Bond]:
        counted = (frame.marks >= REAL) & (self._count < GRADIENT_STEPS) & (history.first_step == 0)
        self._trail[counted] = self._trail[counted] << np.uint64(16) | frame.marks[counted]
        self._count += counted
        complete = np.flatnonzero(counted & (self._count == GRADIENT_STEPS)).tolist()
        for group in namesakes(frame.slots, complete):
            for same in classes_of(group, self._trail):
                if len(classes_of(same, history.first)) > 1 and _can_be_copies(same, frame):
                    yield Bond(same, Basis.GRADIENTS)


def _can_be_copies(members: tuple[int, ...], frame: Frame) -> bool:
    """Terms of a sum over ranks, such as each rank's own bias, also get equal gradients.

    Copies that differ would give each rank another loss.
    """
    losses = [frame.step.ranks[frame.slots.ranks[slot]].loss for slot in members]
    if None in losses:
        return len(frame.slots[members[0]].shape) > 1
    return len(set(losses)) > 1
