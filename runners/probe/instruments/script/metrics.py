"""Writes the values that a script logs, and keeps their summary."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ... import limits, readback, tensors
from ...cuda import capturing
from ...instrument import Instrument
from ...journal import joined_place, launched_place
from ...log import SUFFIX
from .describer import Describer
from .echoes import ON_DEVICE, Echoes
from .keys import Keys
from .summary import Summary
from .values import TOO_DEEP, is_tensor, leaves, number, plain

if TYPE_CHECKING:
    from ...core import Probe

SUMMARY_EVERY_S = 10.0


class Metrics(Instrument):
    name = "metrics"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        # By thread: to the heartbeat, a job that logs makes progress.
        self.calls: Counter[int] = Counter()
        self.reset()

    def reset(self, alone: bool = False) -> None:
        """Start afresh. `alone`: the run is this process's own, whoever started the process."""
        self.summary = Summary()
        self._alone = alone
        self._since = time.time_ns()
        self._placed = False
        self._keys = 0
        self.keys = Keys(self.probe)
        self._summary_due = 0.0
        self._echoes: Echoes | None = None

    def mind_echoes(self) -> Echoes:
        """A framework logs, so from now on a value that comes by two ways is written once."""
        self._echoes = self._echoes or Echoes()
        return self._echoes

    def record(self, data: Mapping[Any, Any], step: int, source: str) -> list[tuple[str, Any]]:
        """Write the numbers in `data`, and return what is no number."""
        self.calls[threading.get_ident()] += 1
        numbers: dict[str, Any] = {}
        rest = {}
        for key, value in data.items():
            if type(value) is float and type(key) is str:
                numbers[key] = value
            else:
                rest[key] = value
        on_device, others = _sort(rest, numbers) if rest else ({}, [])
        if not self.keys.known.issuperset(numbers):
            numbers = self.keys.admitted(numbers)
        if on_device:
            on_device = self.keys.admitted(on_device)
        if self._echoes is not None:
            is_new = functools.partial(self._echoes.is_new, step=step, source=source)
            numbers = {key: value for key, value in numbers.items() if is_new(key, value)}
            for key in on_device:
                is_new(key, ON_DEVICE)
        if not self._placed and (numbers or on_device):
            self._take_place()
        probe = self.probe
        probe.tell("catch_up")
        where = {"step": step, "train_step": probe.completed, "source": source}
        if numbers:
            probe.journal.write("metrics", {**where, "values": numbers})
            self.summary.see(numbers)
        if on_device:
            arrived = functools.partial(self._arrived, list(on_device))
            late = readback.fetch(arrived, *on_device.values())
            probe.emit_late("metrics", {**where, "values": late})
        if len(self.summary.values) != self._keys or time.monotonic() >= self._summary_due:
            self._keep_summary_current()
        return others

    def record_media(self, key: str, step: int, fields: dict[str, Any]) -> None:
        self.calls[threading.get_ident()] += 1
        if not self._placed:
            self._take_place()
        self.probe.tell("catch_up")
        self.probe.emit("media", step=step, train_step=self.probe.completed, key=key, **fields)

    def set_summary(self, values: dict[str, Any]) -> None:
        self.summary.set(values)
        self.write_summary()

    def write_summary(self) -> None:
        self._summary_due = time.monotonic() + SUMMARY_EVERY_S
        describer = self.probe.instrument(Describer)
        if changes := self.summary.take_changes():
            describer.describe({"summary": changes})
        describer.flush()

    def keep_summary_written(self) -> None:
        """For the heartbeat: a job may be killed long after it last logged."""
        describer = self.probe.instrument(Describer)
        if changes := self.summary.take_changes():
            self._summary_due = time.monotonic() + SUMMARY_EVERY_S
            describer.write({"summary": plain(changes)})

    def _arrived(self, keys: list[str], *copies: Any) -> dict[str, Any]:
        numbers = {key: number(copy) for key, copy in zip(keys, copies)}
        self.summary.see(numbers)
        return numbers

    def _keep_summary_current(self) -> None:
        describer = self.probe.instrument(Describer)
        known, self._keys = self._keys, len(self.summary.values)
        describer.claim("summary", list(self.summary.values)[known:])
        if not (self._summary_due or describer.leads):
            # Ranks log in step with each other: rank 0 may not have claimed these keys yet.
            self._summary_due = time.monotonic() + SUMMARY_EVERY_S
            describer.flush()
        elif time.monotonic() >= self._summary_due:
            self.write_summary()

    def _take_place(self) -> None:
        """A process that logs is rank 0, unless the ranks are its children or its parent."""
        self._placed = True
        if self.probe.journal.rank is None and (
            joined_place() or launched_place() or self._is_lone()
        ):
            self.probe.take_rank()

    def _is_lone(self) -> bool:
        processes = sys.modules.get("multiprocessing.process")
        if processes is not None:
            if processes.parent_process() is not None and not self._alone:
                return False
            if _has_spawned(processes):
                return False
        try:
            names = os.listdir(self.probe.journal.folder)
        except OSError:
            return True
        logs = [name[: -len(SUFFIX)].split("-") for name in names if name.endswith(SUFFIX)]
        return not any(
            log[0] == "rank" and (log[2] == str(os.getppid()) or int(log[3], 16) > self._since)
            for log in logs
        )

    def on_exit(self) -> None:
        self.write_summary()

    def on_fork(self) -> None:
        self.reset()


def _has_spawned(processes: Any) -> bool:
    """Whether children such as `mp.spawn` starts are at work. Data workers are daemons."""
    children = list(processes._children)
    return any(type(child).__name__ == "SpawnProcess" and not child.daemon for child in children)


def _sort(
    data: dict[Any, Any], numbers: dict[str, Any]
) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """Add what can be read now to `numbers`; return the scalars on a device, and the rest."""
    on_device, others = {}, []
    # One more than fits, so that the refusal is said.
    for key, value in itertools.islice(leaves(data), limits.KEYS + 1):
        if value is TOO_DEEP:
            continue
        readable = value
        if is_tensor(value):
            readable = tensors.local(value)
            if readable is None or readable.numel() != 1 or readable.is_complex():
                readable = None
            elif not readable.is_cpu:
                if not capturing():
                    on_device[key] = readable
                continue
        if (found := number(readable)) is None:
            others.append((key, value))
        else:
            numbers[key] = found
    return on_device, others
