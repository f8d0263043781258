"""Writes the values that a script logs, and keeps their summary."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Callable

from ... import limits
from ...core import Instrument, Probe
from ...device import readback, tensors
from ...device.cuda import capturing
from ...events import Event, MediaEvent, UpdateEvent, WarningEvent
from ...flatten import flatten
from ...log import SUFFIX, LoggedEvent, form_of
from ...process_log import group_rank, launcher_rank
from .description import SUMMARY, DescriptionWriter
from .summary import Summary
from .values import is_tensor, number, number_reader, warn_of_limit

SUMMARY_EVERY_S = 10.0
MAX_FORMS = 32
ON_DEVICE = object()  # a value that has yet to arrive, and may turn out to be any
_reader: Callable[[type], Any] = functools.lru_cache(maxsize=64)(number_reader)


class Metrics(Instrument):
    name = "metrics"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        # By thread: to the heartbeat, a job that logs makes progress.
        self.calls: defaultdict[int, int] = defaultdict(int)
        self.reset()

    def reset(self, alone: bool = False) -> None:
        """Start afresh. `alone`: the run is this process's own, whoever started the process."""
        self.summary = Summary()
        self.keys = KeyLimit(self.probe)
        self._forms: dict[tuple[str, ...], bytes] = {}  # by a source and its keys
        self._alone = alone
        self._since = time.time_ns()
        self._has_logged = False
        self._summary_size = 0
        self._summary_due = 0.0
        self._deduplicator: Deduplicator | None = None

    def deduplicate(self) -> Deduplicator:
        """A framework logs, so from now on a value that comes by two ways is written once."""
        self._deduplicator = self._deduplicator or Deduplicator()
        return self._deduplicator

    def record(self, data: Mapping[Any, Any], step: int, source: str) -> list[tuple[str, Any]]:
        """Write the numbers in `data`, and return what is no number."""
        self.calls[threading.get_ident()] += 1
        numbers, rest = {}, {}
        for key, value in data.items():
            if type(value) is float:
                numbers[key] = value
            elif (read := _reader(type(value))) and (found := read(value)) is not None:
                numbers[key] = found
            else:
                rest[key] = value
        on_device, others = _split(rest, numbers) if rest else ({}, [])
        form = self._forms.get((source, *numbers))
        if form is None or on_device or self._deduplicator is not None:
            numbers, on_device = self._admit(numbers, on_device, step, source)
            form = self._form(source, numbers)
        probe = self.probe
        probe.tell("catch_up")
        done = probe.completed
        if numbers:
            if not probe.log.write_logged(form, step, done, numbers):
                probe.emit(LoggedEvent(step=step, train_step=done, source=source, values=numbers))
            self.summary.see(numbers)
        if on_device:
            arrived = functools.partial(self._arrived, list(on_device))
            late = readback.fetch(arrived, *on_device.values())
            probe.emit_late(LoggedEvent(step=step, train_step=done, source=source, values=late))
        if len(self.summary.values) != self._summary_size or time.monotonic() >= self._summary_due:
            self._update_summary()
        return others

    def _admit(
        self, numbers: dict[Any, Any], on_device: dict[Any, Any], step: int, source: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that are to be written."""
        if on_device or not self.keys.known.issuperset(numbers):
            numbers, on_device = self.keys.admitted(numbers), self.keys.admitted(on_device)
        if self._deduplicator is not None:
            is_new = functools.partial(self._deduplicator.is_new, step=step, source=source)
            numbers = {key: value for key, value in numbers.items() if is_new(key, value)}
            for key in on_device:
                is_new(key, ON_DEVICE)
        if not self._has_logged and (numbers or on_device):
            self._take_rank()
        return numbers, on_device

    def _form(self, source: str, numbers: dict[str, Any]) -> bytes:
        """Keys that have one are known to be admitted."""
        if len(self._forms) >= MAX_FORMS:
            self._forms = {}
        form = self._forms[(source, *numbers)] = form_of(source, *numbers)
        return form

    def record_media(self, event: MediaEvent) -> None:
        self.calls[threading.get_ident()] += 1
        if not self._has_logged:
            self._take_rank()
        self.probe.tell("catch_up")
        event.train_step = self.probe.completed
        self.probe.emit(event)

    def emit(self, event: Event) -> None:
        """Something else that the script logs, in the log that its values go to."""
        if not self._has_logged:
            self._take_rank()
        self.probe.emit(event)

    def emit_late(self, event: Event) -> None:
        """As `emit`, with fields that may have yet to come from a device."""
        if not self._has_logged:
            self._take_rank()
        self.probe.emit_late(event)

    def set_summary(self, values: dict[str, Any]) -> None:
        self.summary.set(values)
        self.write_summary()

    def write_summary(self) -> None:
        self._summary_due = time.monotonic() + SUMMARY_EVERY_S
        writer = self.probe.instrument(DescriptionWriter)
        if changes := self.summary.take_changes():
            writer.describe(UpdateEvent(summary=changes))
        writer.flush()

    def keep_summary_written(self) -> None:
        """For the heartbeat: a job may be killed long after it last logged."""
        if changes := self.summary.take_changes():
            self._summary_due = time.monotonic() + SUMMARY_EVERY_S
            self.probe.instrument(DescriptionWriter).write_summary(changes)

    def on_exit(self) -> None:
        self.write_summary()

    def on_fork(self) -> None:
        self.reset()

    def _arrived(self, keys: list[str], *copies: Any) -> dict[str, float]:
        found = zip(keys, map(number, copies))
        numbers = {key: value for key, value in found if value is not None}
        self.summary.see(numbers)
        return numbers

    def _update_summary(self) -> None:
        writer = self.probe.instrument(DescriptionWriter)
        known, self._summary_size = self._summary_size, len(self.summary.values)
        writer.claim(SUMMARY, list(self.summary.values)[known:])
        if not (self._summary_due or writer.is_leader):
            # Ranks log in step with each other: rank 0 may not have claimed these keys yet.
            self._summary_due = time.monotonic() + SUMMARY_EVERY_S
            writer.flush()
        elif time.monotonic() >= self._summary_due:
            self.write_summary()

    def _take_rank(self) -> None:
        """A process that logs is rank 0, unless the ranks are its children or its parent."""
        self._has_logged = True
        if self.probe.log.rank is None and (
            group_rank() or launcher_rank() or self._is_only_process()
        ):
            self.probe.take_rank()

    def _is_only_process(self) -> bool:
        processes = sys.modules.get("multiprocessing.process")
        if processes is not None:
            is_child = processes.parent_process() is not None and not self._alone
            # Such as `mp.spawn` starts. Data workers are daemons.
            spawned = [c for c in list(processes._children) if type(c).__name__ == "SpawnProcess"]
            if is_child or not all(child.daemon for child in spawned):
                return False
        try:
            names = os.listdir(self.probe.log.folder)
        except OSError:
            return True
        logs = [name[: -len(SUFFIX)].split("-") for name in names if name.endswith(SUFFIX)]
        return not any(
            log[0] == "rank" and (log[2] == str(os.getppid()) or int(log[3], 16) > self._since)
            for log in logs
        )


def _split(nested: dict[Any, Any], numbers: dict[str, float]) -> tuple[dict[str, Any], list[Any]]:
    """Add what can be read now to `numbers`. Return the scalars on a device, and the rest."""
    on_device, others = {}, []
    # One more than fits, so that the limit's warning is given.
    for key, value in itertools.islice(flatten(nested), limits.KEYS + 1):
        readable = value
        if is_tensor(value):
            readable = tensors.local(value)
            if readable is None or readable.numel() != 1 or readable.is_complex():
                readable = None
            elif not readable.is_cpu:
                if not capturing():
                    on_device[key] = readable
                continue
        if (found := number(readable)) is not None:
            numbers[key] = found
        elif not isinstance(value, Mapping) or (value and key.count(".") + 1 < limits.NESTING):
            others.append((key, value))  # a dict here is one that holds itself
        elif value:
            warn_of_limit(f"values nested over the limit of {limits.NESTING} levels are not logged")
    return on_device, others


class KeyLimit:
    """Bounds the keys that a process logs: a key for every step or sample would fill its memory."""

    def __init__(self, probe: Probe) -> None:
        self.known: set[str] = set()
        self._probe = probe
        self._refused: set[str] = set()

    def admitted(self, values: dict[Any, Any]) -> dict[str, Any]:
        return {name: value for key, value in values.items() if self.admits(name := str(key))}

    def admits(self, key: str) -> bool:
        if key in self.known:
            return True
        if len(key) > limits.KEY_LENGTH:
            which = f"keys over the limit of {limits.KEY_LENGTH:,} characters"
        elif len(self.known) >= limits.KEYS:
            which = f"new keys past the limit of {limits.KEYS:,}"
        else:
            self.known.add(key)
            return True
        if which not in self._refused:
            self._refused.add(which)
            warn_of_limit(f"{which} are not logged")
            self._probe.emit(WarningEvent(message=f"values logged under {which}."))
        return False


class Deduplicator:
    """Knows a logged value again when a framework hands it on to TensorBoard, W&B or tracker."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Any, int, set[str]]] = {}  # a value, its step and its sources

    def expect(self, key: str, value: Any, step: int, source: str) -> None:
        """Take the value as recorded already."""
        self._last[_dotted(key)] = value, step, {source}

    def is_new(self, key: str, value: Any, step: int, source: str) -> bool:
        """A key's last value is a duplicate at the same step, and once from each other source."""
        if value is not ON_DEVICE and (found := self._last.get(_dotted(key))):
            last, last_step, sources = found
            is_same = last is ON_DEVICE or last == value or (last != last and value != value)
            if is_same and (step == last_step or source not in sources):
                sources.add(source)
                return False
        self.expect(key, value, step, source)
        return True


def _dotted(key: str) -> str:
    return key.replace("/", ".")  # TensorBoard joins a nested dict's keys with `/`
