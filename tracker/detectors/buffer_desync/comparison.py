"""Compares the buffers of one data-parallel group, step by step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tracker.analysis.majority import group_by, ranks_by_value
from tracker.analysis.steps import Ranks, Step
from tracker.logs.arrays import unpack
from tracker.runners.probe.events import BufferRow, StepEvent
from tracker.runners.probe.instruments.replicas.readings import FINITE

Key = tuple[str, str]  # a model and a name


@dataclass(frozen=True, eq=False)
class BufferTable:
    """A rank's buffers. Ranks that have the same ones share a table."""

    rows: list[BufferRow]

    @cached_property
    def _sampled(self) -> list[BufferRow]:
        return [row for row in self.rows if row.sampled]

    def read(self, packed: str) -> dict[Key, tuple[BufferRow, int]]:
        digests = unpack(packed, "<u4").tolist()
        rows = self.rows if len(digests) == len(self.rows) else self._sampled
        # They differ in length only where damage took the rows.
        pairs = zip(rows, digests, strict=True) if len(rows) == len(digests) else ()
        return {(row.model, row.name): (row, digest) for row, digest in pairs}


@dataclass(eq=False)
class Track:
    """One buffer on all ranks of the group."""

    row: BufferRow
    digests: frozenset[int]  # at the last reading
    readings: int = 1
    changes: int = 0  # readings at which it had changed
    is_resized: bool = False  # between steps or between ranks, as a cache is
    has_prior: bool = False  # it is also read before the forward pass
    changed_alike: bool = False  # all ranks have changed it to the same new values
    last_equal: int | None = None
    # While it differs: the first and last reading that showed it, and who agreed at the first.
    since: int | None = None
    until: int = 0
    sides: tuple[list[int], ...] = ()
    is_replica: bool = False  # so were the weights around it, when it began to differ
    longest: int = 0  # the most steps for which it has differed and was then made equal

    @property
    def steps_apart(self) -> int:
        return 0 if self.since is None else self.until - self.since + 1

    def note_equal(self, step: int) -> None:
        self.longest = max(self.longest, self.steps_apart)
        self.last_equal, self.since = step, None


class BufferComparison:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.tracks: dict[Key, Track] = {}
        self.batch_sizes: set[int] = set()  # of one forward pass
        self.epoch_began = 0  # the step; 0 without a DataLoader
        self._batch_number = math.inf

    def see(self, number: int, steps: list[tuple[Step, BufferTable]]) -> Iterator[Track]:
        """Yields those that have just begun to differ."""
        first, table = steps[0][0].event, steps[0][1]
        if first.batch_size and len(self.batch_sizes) < 8:
            self.batch_sizes.add(first.batch_size // (first.backwards or 1))
        if first.batch_number is not None:
            if first.batch_number < self._batch_number:
                self.epoch_began = number
            self._batch_number = first.batch_number
        for row in (table.rows[at] for at in first.reduced_buffers if at < len(table.rows)):
            if track := self.tracks.get((row.model, row.name)):
                track.note_equal(number - 1)
        for key, sides in _readings(steps, lambda event: event.prior_buffer_digests):
            if track := self.tracks.get(key):
                track.has_prior = True
                if len({digest for _, digest, _ in sides}) == 1:
                    track.note_equal(number - 1)
        for key, sides in _readings(steps, lambda event: event.buffer_digests):
            if self._has_diverged(number, key, sides):
                yield self.tracks[key]

    def _has_diverged(self, number: int, key: Key, sides: list["_Side"]) -> bool:
        row, digests = sides[0][0], frozenset(digest for _, digest, _ in sides)
        if (track := self.tracks.get(key)) is None:
            track = self.tracks[key] = Track(row, digests)
        else:
            track.readings += 1
            track.changes += digests != track.digests
            track.changed_alike |= digests != track.digests and len(digests) == 1
        track.is_resized |= any(own.shape != track.row.shape for own, _, _ in sides)
        track.row, track.digests, track.until = row, digests, number
        if len(digests) == 1:
            track.note_equal(number)
        elif track.since is None:
            values = {rank: digest for _, digest, ranks in sides for rank in ranks}
            track.since, track.sides = number, tuple(ranks_by_value(values).values())
            return True
        return False


_Side = tuple[BufferRow, int, list[int]]  # some ranks' row and digest, and those ranks


def _readings(
    steps: list[tuple[Step, BufferTable]], packed: Callable[[StepEvent], str | None]
) -> Iterator[tuple[Key, list[_Side]]]:
    """Of the buffers that every rank has read, and found finite. Equal texts are decoded once."""
    alike = group_by(steps, lambda one: (one[1], packed(one[0].event)))
    decoded = [
        (table.read(text) if text else {}, [step.rank for step, _ in own])
        for (table, text), own in alike.items()
    ]
    for key in decoded[0][0]:
        sides = [(*values[key], ranks) for values, ranks in decoded if key in values]
        if len(sides) == len(decoded) and all(digest >= FINITE for _, digest, _ in sides):
            yield key, sides
