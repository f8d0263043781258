"""The numbers that earlier imports have put in a run, as hashes: 8 bytes for each."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tracker.importers import groups
from tracker.importers.groups import Mask
from tracker.logs.metric_values import MetricValues


class StoredValues:
    def __init__(self, stored: Iterable[MetricValues]) -> None:
        self._hashes = np.concatenate([np.zeros(0, np.uint64), *map(_hashes, stored)])
        self._hashes.sort()
        # At the first of equal hashes, since a source may hold the same value twice.
        self._taken = np.zeros(len(self._hashes), np.uint32)
        self._left = len(self._hashes)

    @property
    def has_unmatched(self) -> bool:
        return self._left > 0

    def match(self, logged: MetricValues) -> Mask:
        """Which of these the run already has. Each stored value matches once."""
        found = np.zeros(len(logged), bool)
        if self._left:
            hashes = _hashes(logged)
            order = np.argsort(hashes, kind="stable")
            hashes, last = hashes[order], len(self._hashes) - 1
            first = np.minimum(self._hashes.searchsorted(hashes), last)
            at = first + self._taken[first] + groups.places(groups.changes(hashes).cumsum())
            found[order] = is_stored = (at <= last) & (self._hashes[np.minimum(at, last)] == hashes)
            np.add.at(self._taken, first[is_stored], np.uint32(1))
            self._left -= int(is_stored.sum())
        return found


def _hashes(logged: MetricValues) -> NDArray[np.uint64]:
    keys = np.array([hash(key) for key in logged.keys], np.int64).view(np.uint64)
    values = np.where(np.isnan(logged.values), np.nan, logged.values)  # a log has only one NaN
    places = _mixed(logged.steps.view(np.uint64))[logged.rows] ^ keys[logged.columns]
    return _mixed(_mixed(places) ^ values.view(np.uint64))


def _mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The last steps of SplitMix64."""
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    words ^= words >> 31
    return words
