"""Spares a large frozen model, such as the base under LoRA, from being read at every step.

A write through `.data` or by a collective moves no version counter, so ranks cannot each decide
when to look again: one would log a new digest beside the others' old ones. All of them therefore
log what they read at the same steps. A parameter that has changed is read at every step from then
on, and its version counter tells at which step it changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...checksums.definition import Measures
from ...checksums.dispatch import Replay
from ...core import Step
from ...device.readback import Late, then
from ...device.tensors import own_shard, stored
from ...events import FrozenChange
from ..budget.thinning import FULL_STEPS

EVERY = 32  # steps; also at each power of two
MIN_BYTES = 64 << 20  # fewer are read in no time


def frozen_positions(step: Step) -> list[int]:
    """Those that are worth sparing."""
    if not step.backend.has_version_counters:
        return []
    frozen = [place for place, row in enumerate(step.rows) if not row.trainable]
    inner = (tensor for place in frozen for tensor in stored(step.parameters[place]))
    return frozen if sum(one.numel() * one.element_size() for one in inner) >= MIN_BYTES else []


class FrozenParameters:
    """For one table of parameters."""

    def __init__(self, positions: list[int]) -> None:
        self.positions = frozenset(positions)
        self._read_at = self._seen = -1
        self._replay = Replay()
        self._reading: Any = None  # the last of all of them, which may not have arrived
        self._known: Measures | None = None  # the last that has
        self._unchanged = positions  # as far as the readings that have arrived show
        self._versions: tuple[list[int], list[Any]] = [], []  # positions as last seen, and theirs
        self._others: list[int] = []  # the positions that are not among `_unchanged`
        self._written_at: dict[int, int] = {}  # since then, by their version counters
        self._changes: dict[int, list[FrozenChange]] = {}  # by the step that found them

    def measure(self, step: Step) -> Any:
        """`Measures` of all parameters. None if a budget left out the reading that others made."""
        number, parameters = step.number, step.parameters
        self._note_writes(step)
        if self._read_at < 0 or number == _last_reading(number):
            written_at, self._written_at = self._written_at, {}
            take = partial(self._take, self._read_at, number, written_at)
            self._read_at, self._reading = number, then(take, step.measure(parameters))
            return self._reading
        if self._read_at < _last_reading(number):
            return None
        has_arrived = not isinstance(self._reading, Late) or self._reading.is_converted
        wanted = parameters
        if has_arrived and self._known is not None:
            wanted = [None] * len(parameters)
            for place in self._others:
                wanted[place] = parameters[place]
        return then(self._fill_in, step.measure(wanted, self._replay))

    def changes_at(self, number: int) -> Sequence[FrozenChange]:
        """Those that this step found. Ask once its reading has arrived."""
        return self._changes.pop(number, ())

    def _note_writes(self, step: Step) -> None:
        places = self._unchanged
        versions = _versions(list(map(step.parameters.__getitem__, places)), step.plain)
        # Only if the step before was seen too is this the very step.
        if (places, versions) != self._versions and self._seen == step.number - 1:
            earlier = dict(zip(*self._versions))
            for place, version in zip(places, versions):
                if earlier.get(place, version) != version:
                    self._written_at.setdefault(place, step.number)
        self._versions, self._seen = (places, versions), step.number

    def _take(self, after: int, number: int, written_at: dict[int, int], new: Measures) -> Measures:
        old, self._known = self._known, new
        if old is None:
            self._others = [at for at in range(len(new.digests)) if at not in self.positions]
        elif changed := [at for at in self._unchanged if old.digests[at] != new.digests[at]]:
            self._unchanged = sorted(set(self._unchanged).difference(changed))
            self._others = self._others + changed
            if after < number - 1:
                self._changes[number] = [
                    FrozenChange(at, written_at.get(at, after + 1), written_at.get(at, number))
                    for at in changed
                ]
        return new

    def _fill_in(self, new: Measures) -> Measures:
        if self._known is None:  # the first reading was given up, with a stuck device
            return new
        digests, norms = self._known.digests[:], self._known.norms[:]
        for place in self._others:
            digests[place], norms[place] = new.digests[place], new.norms[place]
        return Measures(digests, norms)


def _last_reading(number: int) -> int:
    if number <= FULL_STEPS:
        return number
    return max(number // EVERY * EVERY, 1 << number.bit_length() >> 1)


def _versions(parameters: list[Any], are_plain: bool) -> list[Any]:
    if are_plain:
        with contextlib.suppress(RuntimeError):  # one keeps no count
            return [parameter._version for parameter in parameters]
    return list(map(_version, parameters))


def _version(parameter: Any) -> tuple[int, int]:
    shard = own_shard(parameter)
    if shard.is_inference() or parameter.is_inference():  # which keeps no count
        return 0, 0
    return parameter._version, shard._version
