"""Turns W&B's records into events: history, summary, alerts, console and system metrics."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tracker.analysis import phrases
from tracker.importers import limits
from tracker.importers.source_run import ImportContext, Record
from tracker.importers.text import as_json
from tracker.importers.wandb import messages
from tracker.importers.wandb.framing import Records
from tracker.importers.wandb.media import MediaReader
from tracker.importers.wandb.run_file import RunFile
from tracker.runners.probe import events
from tracker.runners.probe.flatten import flatten
from tracker.runners.probe.instruments.script.console import LineBuffer
from tracker.runners.probe.instruments.script.summary import STATISTICS, Summary, statistics_in
from tracker.runners.probe.instruments.script.values import number, whole_number
from tracker.runners.probe.masking import mask_printed

_OWN_KEYS = ("_step", "_timestamp", "_runtime", "_wandb")
_MAXIMIZE = 2
_SEVERITIES = {"WARN": "warning", "ERROR": "error"}
_GPUS = (1, 2, 3)  # the kinds of device: NVIDIA's, AMD's and Apple's
_MAX_SUMMARY_TEXT = 200  # characters of logged text, as in `tracker.log`
# Those of W&B's system metrics that tracker has too: its name for each, and a factor.
_SYSTEM_KEYS = (
    (re.compile(r"proc\.memory\.rssMB"), "memory_bytes", 1 << 20),
    (re.compile(r"gpu\.(\d+)\.gpu"), r"gpu.\1.percent", 1),
    (re.compile(r"gpu\.(\d+)\.memoryAllocatedBytes"), r"gpu.\1.memory_bytes", 1),
)


@dataclass
class Steps:
    """Where a file's steps lie in its run."""

    offset: int = 0
    end: float = math.inf  # a later file took the steps from here on again


class RunRecords:
    """The summary is worked out anew, since each file's own knows nothing of the earlier files."""

    def __init__(self, context: ImportContext) -> None:
        self._context = context
        self._summary = Summary()
        self._summarised: set[str] = set()  # patterns of the keys that have statistics
        self._media = MediaReader()
        self._logged: set[str] = set()  # the history's keys whose values are no numbers
        self._summary_media: dict[str, Any] = {}  # an old client repeats its whole summary
        self._next_step = 0  # for rows without one, as in W&B's shared mode

    def summary(self) -> events.UpdateEvent:
        return events.UpdateEvent(summary=self._summary.values)

    def of(self, file: RunFile, steps: Steps) -> Iterator[Record]:
        self._time = file.started
        self._streams = {"stdout": LineBuffer(), "stderr": LineBuffer()}
        parse = messages.message_class("Record").FromString
        changes = None
        with messages.refusing(file.path):
            for data in itertools.islice(Records(file.path), file.records):
                self._context.advance(len(data))
                for kind, message in parse(data).ListFields():
                    name = kind.name
                    # A newer client repeats each row as a summary, just before the row.
                    if changes and not (name == "history" and _is_derived(changes)):
                        yield from self._summarise(changes, file)
                    changes = None
                    if name == "history":
                        yield from self._row(message.items, file, steps)
                    elif name == "summary":
                        changes = message
                    elif name == "metric":
                        yield from self._definition(message)
                    elif name == "stats":
                        yield from _system(message)
                    elif name == "alert":
                        yield self._alert(message)
                    elif name == "artifact":
                        if not message.type.startswith(("run_table", "wandb-")):  # its own
                            self._media.leave_out(message.name, "tracker has no artifacts")
                    else:
                        yield from self._console(name, message)
            if changes:
                yield from self._summarise(changes, file)
        yield from self._media.saved(file.files, self._time)
        if file.exit_code is not None:
            for stream, buffer in self._streams.items():
                if lines := buffer.end():
                    yield events.ConsoleEvent(time=self._time, stream=stream, lines=lines)
        for reason, keys in self._media.take_left_out().items():
            self._context.note(f"{file.path}: left out {phrases.listed(sorted(keys))}: {reason}.")

    def _row(self, items: Any, file: RunFile, steps: Steps) -> Iterator[Record]:
        row = _flat_row(items)
        if not (is_numbers := {float, int}.issuperset(map(type, row.values()))):
            row = messages.apply(items, {})
        step, time, *_ = (row.pop(key, None) for key in _OWN_KEYS)
        step = self._next_step if (step := whole_number(step)) is None else step + steps.offset
        self._next_step, self._time = step + 1, number(time) or self._time
        if step >= steps.end:
            return
        numbers = {}
        for key, value in row.items() if is_numbers else _leaves(row):
            if type(value) is float:
                numbers[key] = value
            elif isinstance(value, int) and (amount := number(value)) is not None:
                numbers[key] = amount
            elif value is not None:
                self._logged.add(key)
                yield from self._media.records(key, value, step, self._time, file.files)
                if isinstance(value, str) and len(value) <= _MAX_SUMMARY_TEXT:
                    self._summary.set({key: value})
        if numbers:
            self._summary.see(numbers)
            yield events.MetricsEvent(time=self._time, step=step, values=numbers)

    def _summarise(self, changes: Any, file: RunFile) -> Iterator[Record]:
        values = self._summary.values
        for item in changes.removals:
            key = ".".join(messages.path_of(item))
            for name in [name for name in values if name == key or name.startswith(f"{key}.")]:
                del values[name]
        own = [item for item in changes.updates if messages.path_of(item)[0] not in _OWN_KEYS]
        for key, value in _leaves(messages.apply(own, {})) if own else ():
            name, _, statistic = key.rpartition(".")
            is_statistic = statistic in (*STATISTICS, "best") and any(
                fnmatchcase(name, pattern) for pattern in self._summarised
            )
            is_long = isinstance(value, str) and len(value) > _MAX_SUMMARY_TEXT
            if is_statistic or (key in self._logged and (is_long or isinstance(value, dict))):
                continue
            if not isinstance(value, dict):
                self._summary.set({key: as_json(value)})
            elif self._summary_media.get(key) != value:
                self._summary_media[key], step = value, max(self._next_step - 1, 0)
                yield from self._media.records(key, value, step, self._time, file.files)

    def _alert(self, alert: Any) -> events.AlertEvent:
        self._time += 1e-6  # it has no time of its own, and alerts are listed by theirs
        return events.AlertEvent(
            time=self._time,
            step=self._next_step - 1 if self._next_step else None,
            title=mask_printed(alert.title),
            text=mask_printed(alert.text),
            severity=_SEVERITIES.get(alert.level, "info"),
            wait=max(alert.wait_milliseconds, 0) / 1000,
        )

    def _definition(self, metric: Any) -> Iterator[Record]:
        if not (name := metric.name or metric.pattern) or metric.is_from_pattern:
            return
        if wanted := " ".join(kind.name for kind, _ in metric.summary.ListFields()):
            self._summarised.add(name.replace("[", "[[]"))
            goal = "maximize" if metric.goal == _MAXIMIZE else None
            self._summary.define(name, list(dict.fromkeys(statistics_in(wanted, goal) or ())))
        if metric.step_metric or metric.options.hidden:
            self._time += 1e-6  # definitions apply in the order of their times
            yield events.DefineMetricEvent(
                time=self._time,
                name=name,
                step_metric=metric.step_metric or None,
                step_sync=metric.options.step_sync if metric.step_metric else None,
                hidden=metric.options.hidden or None,
                overwrite=metric.control.overwrite,
            )

    def _console(self, kind: str, output: Any) -> Iterator[Record]:
        stream, text = "stdout", output.text.decode(errors="replace")
        if kind == "output_logger":
            text = text.removesuffix("\n") + "\n"
        else:
            stream = "stdout" if output.is_stdout else "stderr"
            self._time = messages.seconds(output.time) or self._time
        if lines := self._streams[stream].add(text):
            yield events.ConsoleEvent(time=self._time, stream=stream, lines=lines)


def _is_derived(changes: Any) -> bool:
    """What the script sets has a key."""
    return bool(changes.updates) and not changes.updates[0].key


def _flat_row(items: Any) -> dict[str, Any]:
    """One call to the JSON parser for a whole row takes a third of the time of one for each."""
    keys = [item.key or ".".join(item.path[:]) for item in items]
    values = json.loads(f"[{','.join([item.json for item in items])}]")
    return dict(zip(keys, values, strict=True))


def _leaves(tree: dict[str, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """As `flatten`, but a dict with a `_type`, such as an image, is one value."""
    if depth > limits.NESTING:
        raise RecursionError
    for key, value in tree.items():
        if isinstance(value, dict) and "_type" not in value:
            yield from _leaves(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def _system(stats: Any) -> Iterator[Record]:
    values = {}
    for key, value in flatten(messages.apply(stats.items, {})):
        if isinstance(value, int | float) and (amount := number(value)) is not None:
            same = (one for one in _SYSTEM_KEYS if one[0].fullmatch(key))
            pattern, name, factor = next(same, (None, key, 1))
            values[pattern.sub(name, key) if pattern else key] = float(amount * factor)
    sample = stats.sample
    gpus = [(f"gpu.{one.index}", one) for one in sample.devices if one.kind in _GPUS]
    for key, measured, factor in (
        ("cpu", sample.process.cpu_share, 100),
        ("memory_bytes", sample.process.memory_bytes, 1),
        *((f"{name}.percent", gpu.busy_share, 100) for name, gpu in gpus),
        *((f"{name}.memory_bytes", gpu.memory_bytes, 1) for name, gpu in gpus),
    ):
        if measured:
            values.setdefault(key, float(measured[-1] * factor))
    if values:
        time = messages.seconds(stats.time) or messages.seconds(sample.time)
        yield events.SystemEvent(time=time, values=values)
