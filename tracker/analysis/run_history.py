"""What a resume is compared with: the batches of a run's ranks, and their state at its saves."""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.step_columns import StepColumns
from tracker.runners.probe.events import CheckpointEvent, EpochEvent, StepEvent, TrainingStateEvent

RANKS_FOLLOWED = 8  # the others run the same script
_MAX_STEPS = 1 << 18
_MAX_STATES, _MAX_EPOCHS, _MAX_FILES = 16, 256, 256


def content_key(event: CheckpointEvent) -> int:
    """The same for a file when it is saved and when it is loaded."""
    return hash(frozenset(tensor.digest for tensor in event.tensors))


class Batches(NamedTuple):
    """Of some steps in a row. A number is that in the epoch, or 0 without a DataLoader."""

    steps: NDArray[np.int64]
    digests: NDArray[np.int64]
    numbers: NDArray[np.int64]
    rows: NDArray[np.int64]


class RankHistory:
    """Of one rank in one attempt."""

    def __init__(self) -> None:
        self.states: deque[TrainingStateEvent] = deque(maxlen=_MAX_STATES)
        self.epochs: deque[EpochEvent] = deque(maxlen=_MAX_EPOCHS)
        self.files: deque[tuple[int, int]] = deque(maxlen=_MAX_FILES)  # a step and `content_key`
        self._columns = StepColumns(len(Batches._fields), _MAX_STEPS)

    def see_step(self, event: StepEvent) -> None:
        if (digest := event.batch or event.inputs) is None:
            return
        values = event.step, hash(digest), event.batch_number or 0, event.batch_size or 0
        self._columns.append(values)

    def epoch_at(self, step: int) -> EpochEvent | None:
        """The last that was recorded of those that had begun."""
        begun = (one for one in self.epochs if one.steps and one.steps[0] <= step)
        return max(begun, key=lambda one: one.steps[0], default=None)

    def batches(self, after: float, until: float) -> Batches:
        return Batches(*self._columns.between(after, until))


class RunHistory(defaultdict[tuple[int, int], RankHistory]):
    """By attempt and rank."""

    def __init__(self) -> None:
        super().__init__(RankHistory)
