"""Folds the readings of one copy: when it was used and refreshed, and what changed."""

import re
from collections import deque
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracker.analysis.state import Process
from tracker.logs.arrays import unpack
from tracker.runners.probe.events import CopyEvent, CopyReadEvent

MAX_MOMENTS = 1024
RECENT = 32  # changes, by which its pace is judged
_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ASSIGNED = re.compile(r"^[\w\s.,\[\]]+[-+*/]?=(?!=)")
_CALLED = re.compile(r"[\w.\[\]]+(?=\()")
_CALLS_ANY_MODEL = re.compile(r"(?<![\w.])(m|lm|model|net|network|module|policy)[(.]")


class Moment(NamedTuple):
    step: int  # 0 in a process that takes none, where the time tells
    time: float
    uses: int = 0  # so far


class CopyHistory:
    def __init__(self, process: Process, description: CopyEvent) -> None:
        self.process, self.description = process, description
        count = len(description.rows)
        self.start: Moment | None = None
        self.first_digests = self.digests = np.zeros(count, np.uint64)
        self.first_norms = self.earlier_norms = self.norms = np.zeros(count)
        self.used = np.ones(count, bool)
        self.uses: list[Moment] = []  # those at which it was read
        self.updates: list[Moment] = []  # refreshes after which a reading found a change
        self.changes_read: deque[Moment] = deque(maxlen=RECENT)  # the latest such readings
        self.futile: list[Moment] = []  # refreshes since the last of those
        self.refreshes = 0
        self.hows: set[str] = set()
        self.has_adapters = False
        self.changes = 0  # readings that found one
        # For each parameter: which of them last found it changed, and when; the most that it has
        # sat out before.
        self.changed_in, self.longest_rest = np.zeros(count, int), np.zeros(count, int)
        self.changed_at = np.zeros((count, 2))

    def see(self, event: CopyReadEvent) -> None:
        now = Moment(event.step, event.time, event.uses)
        refreshes = [Moment(one.step, one.time, event.uses) for one in event.refreshes]
        hows = {one.how for one in event.refreshes}
        self.has_adapters |= bool(event.adapters)
        if event.unused is not None:
            self.used = ~np.isin(np.arange(len(self.used)), event.unused)
        if event.uses:
            _add(self.uses, [now])
        changed = self._read(event, now)
        if "cast" in hows:
            return
        self.refreshes += len(refreshes)
        self.hows |= hows
        if not changed.any():
            _add(self.futile, refreshes if self.start is not now else [])
            return
        self.changes += 1
        self.changes_read.append(now)
        rests = self.changes - self.changed_in
        self.longest_rest = np.where(
            changed, np.maximum(self.longest_rest, rests), self.longest_rest
        )
        self.changed_in[changed], self.changed_at[changed] = self.changes, now[:2]
        _add(self.updates, refreshes or [now])
        self.futile = []

    def _read(self, event: CopyReadEvent, now: Moment) -> np.ndarray:
        """Takes its values, and gives a mask of those that have changed."""
        before = self.digests
        if event.digests is not None and event.norms is not None:
            digests, norms = unpack(event.digests, "<u8"), unpack(event.norms, "<f4").astype(float)
            if len(digests) == len(norms) == len(before):
                if self.start is None:
                    self.start, self.changed_at[:] = now, now[:2]
                    self.first_digests = before = digests
                    self.first_norms = self.norms = norms
                self.digests, self.earlier_norms, self.norms = digests, self.norms, norms
        return np.asarray(self.digests != before)

    @cached_property
    def kind(self) -> int:
        """The same for copies that are built alike and called from the same lines."""
        one = self.description
        lines = tuple((frame.file, frame.line) for frame in one.stack)
        return hash((one.model, one.within, lines, tuple(row.name for row in one.rows)))

    @cached_property
    def words(self) -> frozenset[str]:
        """Those by which the script knows it: of its class, and of the line that calls it."""
        description = self.description
        *outer, line = ["", *((one.code or "").partition("#")[0] for one in description.stack)]
        names = [description.model, description.within, *_CALLED.findall(line)]
        if outer and _CALLS_ANY_MODEL.search(line):  # so the name is in its caller's arguments
            names.append(_ASSIGNED.sub("", outer[-1]))
        return words_in(" ".join(names))


def words_in(text: str) -> frozenset[str]:
    return frozenset(map(str.lower, _WORD.findall(text)))


def _add(moments: list[Moment], new: list[Moment]) -> None:
    moments += new
    if len(moments) > MAX_MOMENTS:  # the first and the latest stay
        del moments[MAX_MOMENTS // 8 : -MAX_MOMENTS // 8 : 2]
