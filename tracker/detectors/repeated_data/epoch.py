"""The first batches of a pass over a loader, and the repeats among several such beginnings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracker.logs.arrays import unpack
from tracker.runners.probe.events import EpochEvent

Numbers = NDArray[np.int64]

MIN_DISTINCT = 12  # samples, whose order does not come twice by chance
MIN_DISTINCT_IF_REPEATING = 4
MIN_SHARE = 0.02  # of the samples, that readers must have in common
# Equal samples in a dataset, or drawn with replacement, come twice to one reader as well as to two.
TIMES_CHANCE, CHANCE_MARGIN = 4, 3


@dataclass(frozen=True, eq=False)
class Epoch:
    """Each array has a value for each sample; a hash or index of 0 is unknown."""

    event: EpochEvent

    @cached_property
    def indices(self) -> Numbers:
        return unpack(self.event.indices, "<u4").astype(np.int64)

    @cached_property
    def samples(self) -> Numbers:
        return unpack(self.event.samples, "<u4").astype(np.int64)

    @cached_property
    def labels(self) -> Numbers:
        return unpack(self.event.labels, "<u4").astype(np.int64)

    @cached_property
    def batch(self) -> Numbers:
        """The number of each sample's batch, from 0."""
        return np.repeat(np.arange(len(self.event.sizes)), self.event.sizes)

    @property
    def step(self) -> int:
        return self.event.steps[0]

    @property
    def _enough_indices(self) -> int:
        """GRPO's first batches hold a few prompts many times. Of a large set, those tell enough."""
        length = (self.event.length or 0) if self.event.repeats else 0
        counts = range(MIN_DISTINCT_IF_REPEATING, MIN_DISTINCT)
        enough = (n for n in counts if math.perm(length, n) >= math.factorial(MIN_DISTINCT))
        return next(enough, MIN_DISTINCT)

    def has_order_of(self, other: "Epoch") -> bool:
        if self.indices.any():
            return is_same(self.indices, other.indices, self._enough_indices)
        return is_same(self.samples, other.samples, MIN_DISTINCT)

    def has_content_of(self, other: "Epoch") -> bool:
        """Augmentation changes the inputs, and leaves the labels."""
        return is_same(self.samples, other.samples, 2) or is_same(self.labels, other.labels, 2)


def is_same(ours: Numbers, theirs: Numbers, min_distinct: int) -> bool:
    """As far as both go, and with enough different values to mean something."""
    ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
    return np.array_equal(ours, theirs) and len(np.unique(ours[ours != 0])) >= min_distinct


@dataclass(frozen=True)
class Overlap:
    """The samples that more than one reader, a worker or a rank, has given."""

    readers: tuple[int, ...]
    share: float  # of all samples: those that another reader had already given
    first_batch: int  # in which that happened
    batches_apart: int  # the most between two readings of a sample
    keeps_order: bool  # they read a stretch of the data alike, and did not each shuffle it


def overlap(keys: Numbers, readers: Numbers, batches: Numbers) -> Overlap | None:
    """The arrays hold each sample's identity, reader and batch. None if chance explains it."""
    known = np.flatnonzero(keys)
    order = known[np.lexsort((batches[known], keys[known]))]
    is_repeat = keys[order[1:]] == keys[order[:-1]]
    earlier, later = order[:-1][is_repeat], order[1:][is_repeat]
    distinct = len(np.unique(keys[known] << 24 | readers[known]))
    within = len(known) - distinct
    across = len(later) - within
    by_chance = (within + CHANCE_MARGIN) * (len(np.unique(readers)) - 1)
    if across <= max(TIMES_CHANCE * by_chance, MIN_SHARE * len(known)):
        return None
    is_across = readers[earlier] != readers[later]
    earlier, later = earlier[is_across], later[is_across]
    following = np.append(keys[1:], 0)
    return Overlap(
        readers=tuple(np.union1d(readers[earlier], readers[later]).tolist()),
        share=across / len(known),
        first_batch=int(batches[later].min()),
        batches_apart=int((batches[later] - batches[earlier]).max()),
        keeps_order=bool(np.mean(following[earlier] == following[later]) > 0.4),
    )


def overlap_of_ranks(
    ranks: Sequence[int], epochs: Sequence[Epoch], keys: Sequence[Numbers]
) -> Overlap | None:
    readers = np.repeat(ranks, [len(own) for own in keys])
    return overlap(np.concatenate(keys), readers, np.concatenate([one.batch for one in epochs]))
