"""What each slot held at the start and at the last look, and when it first changed."""

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.topology.slots import Frame, carried

NEVER = np.iinfo(np.int64).max


class History:
    def __init__(self) -> None:
        self.first = np.zeros(0, np.uint64)
        self.first_norms = np.zeros(0, np.float32)
        self.first_step = np.zeros(0, np.int64)  # NEVER until a digest has been seen
        self.constant = np.zeros(0, bool)  # all its values were the same at the start
        self.last = np.zeros(0, np.uint64)
        self.changed_at = np.zeros(0, np.int64)

    def renumber(self, origins: NDArray[np.intp]) -> None:
        for name, values in vars(self).items():
            fresh = NEVER if name in ("first_step", "changed_at") else 0
            setattr(self, name, carried(values, origins, fresh))

    def begin(self, frame: Frame) -> NDArray[np.bool_]:
        """Note the slots that are seen for the first time, and return them."""
        new: NDArray[np.bool_] = frame.present & (self.first_step == NEVER)
        self.first[new] = self.last[new] = frame.digests[new]
        self.first_norms[new], self.first_step[new] = frame.norms[new], frame.step.number
        for rank, own in frame.step.ranks.items():
            if own.digests is not None and (constant := own.event.get("constant")):
                self.constant[np.add(constant, frame.slots.starts[rank])] = True
        return new

    def add(self, frame: Frame) -> None:
        changed = frame.present & (frame.digests != self.last)
        self.changed_at[changed & (self.changed_at == NEVER)] = frame.step.number
        self.last[changed] = frame.digests[changed]
