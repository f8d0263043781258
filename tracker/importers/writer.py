"""Writes another tool's run as a log, leaving out what earlier imports have written."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.description import describe
from tracker.errors import TrackerError, UsageError
from tracker.importers import limits
from tracker.importers.source_run import (
    MAX_TIME,
    Config,
    ImportContext,
    Media,
    MediaFile,
    Options,
    Record,
    SourceRun,
    check_step,
)
from tracker.importers.stored_values import StoredValues
from tracker.importers.text import readable
from tracker.importers.transaction import ImportedRun, Transaction
from tracker.logs.folder import RunFolder
from tracker.logs.metric_values import NO_STEP, MetricValues
from tracker.logs.reader import all_events, writer_of
from tracker.runners.probe import events
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.log import Log, encode, spell_non_finite
from tracker.runners.probe.masking import masked

_ROLE = "import"
_AHEAD = 1000  # records in which a run's first time is sought
_PART = 1 << 16  # values in one event, whose rows times its keys then fit 32 bits
_PACKED_FROM = 256  # values; fewer stay readable


def write_run(
    source: SourceRun, path: Path, target: Transaction, context: ImportContext
) -> ImportedRun:
    """Add to the source's run whatever it does not have yet."""
    for generation in itertools.count():
        identity = f"{source.tool}\n{source.identity}\n{generation}"
        run_id = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:10]
        old = _OldEvents(target.data.run(run_id))
        with target.scratch() as scratch:
            draft = RunFolder(scratch / run_id)
            new = _NewEvents(source, path, context.options, old, draft)
            _write_log(draft, new, path)
            if new.added and old.has_unmatched:
                continue  # not the same run grown longer, but another
            if new.changed:
                target.commit(draft)
        break
    if generation and not old.exists:
        context.note(f"{path} has other values than were imported before; it is a new run.")
    return ImportedRun(run_id, new.name, not old.exists, new.changed, new.added)


def _write_log(draft: RunFolder, new: Iterable[events.Event], path: Path) -> None:
    draft.path.mkdir()
    log = Log(draft.path, events.ProcessEvent(role=_ROLE))
    log.close()
    # Not `Log.write`, which drops what the disk refuses, as a job needs; an import must fail.
    with open(log.path, "ab") as file:
        if not file.tell():
            raise TrackerError(f"cannot write in {draft.path.parents[2]}.")
        for line in map(encode, new):
            if len(line) > limits.RECORD_BYTES:
                raise UsageError(
                    f"{path} has a record of over {phrases.size(limits.RECORD_BYTES)}."
                )
            file.write(line)


class _OldEvents:
    """What earlier imports put in a run, without the user's own edits."""

    def __init__(self, run: RunFolder) -> None:
        logs = [log for log in run.logs() if log.name.startswith(f"{_ROLE}-")]
        logs.sort(key=lambda log: writer.time if (writer := writer_of(log)) else 0)
        self.exists = bool(logs)
        self.exit_code: int | None = None
        self.ended_at = 0.0
        self.media: Counter[int] = Counter()  # a source may hold the same one twice
        self.others: Counter[int] = Counter()  # console lines, system samples and the like
        self.folder = run
        self._updates: list[events.UpdateEvent] = []
        stored = _gathered(itertools.chain.from_iterable(map(all_events, logs)))
        self.values = StoredValues(self._numbers_among(stored))
        self.description = describe(self._updates)

    def _numbers_among(self, records: Iterable[Record]) -> Iterator[MetricValues]:
        for record in records:
            match record:
                case MetricValues():
                    yield record
                case events.PackedMetricsEvent():
                    yield MetricValues.unpack(record)
                case events.MediaEvent():
                    self.media[_hash_of_media(record)] += 1
                case events.UpdateEvent():
                    self._updates.append(record)
                case events.ExitEvent():
                    self.exit_code, self.ended_at = record.code, record.time
                case events.Event():
                    self.others[_hash_of_other(record)] += 1

    @property
    def has_unmatched(self) -> bool:
        return self.values.has_unmatched or bool(self.media.total())


def _gathered(records: Iterable[Record]) -> Iterator[Record]:
    """With the numbers in arrays. Those of a `MetricsEvent` may come after later records."""
    rows: list[events.MetricsEvent] = []
    size = 0
    for record in records:
        if not isinstance(record, events.MetricsEvent):
            yield record
        elif record.values:
            rows.append(record)
            if (size := size + len(record.values)) >= _PART:
                yield MetricValues.of(rows)
                rows, size = [], 0
    if rows:
        yield MetricValues.of(rows)


def _first_time(records: Iterator[Record], ahead: list[Record]) -> float | None:
    """Among the first records, which are moved to `ahead`."""
    times: list[float] = []
    while len(times) < _AHEAD and (record := next(records, None)) is not None:
        ahead.append(record)
        if isinstance(record, MetricValues):
            times += record.times[:_AHEAD].tolist()
        else:
            times.append(record.time if isinstance(record, events.Event) else 0)
    return min(filter(_valid, times), default=None)


def _take(stored: Counter[int], found: int) -> bool:
    if not stored[found]:
        return False
    stored[found] -= 1
    return True


def _hash_of_other(event: events.Event) -> int:
    # Not of a line's text, whose masking depends on the secrets that were seen before it.
    if isinstance(event, events.FileEvent):
        return hash((event.name, event.file))
    return hash((event.TYPE, event.time, getattr(event, "name", None)))


def _hash_of_media(media: events.MediaEvent) -> int:
    rows = spell_non_finite(media.rows)  # as a log gives them back
    content = media.text, media.edges, media.counts, media.file, media.first_row, rows
    # Of the text, since NaN equals nothing and Python hashes -1 as it does -2.
    return hash(repr((media.step, media.key, content)))


class _NewEvents:
    """The events that bring a run up to date with its source."""

    def __init__(
        self, source: SourceRun, path: Path, options: Options, old: _OldEvents, draft: RunFolder
    ) -> None:
        self._source, self._path, self._options = source, path, options
        self._old, self._draft = old, draft
        self._config: Config = {}
        self._latest: dict[str, tuple[int, float]] = {}  # each key's last step and value
        self._summary: dict[str, Any] | None = None
        name = options.name or old.description.name or source.name
        self.name = masked(events.RunEvent(name=name)).name or ""
        self._end = 0.0  # the latest time so far, which a record without one takes
        self.added = 0
        self.changed = not old.exists

    def __iter__(self) -> Iterator[events.Event]:
        source = self._source
        masked(source.description)  # its secrets are then known wherever else they turn up
        records, ahead = iter(source.records()), list[Record]()
        first = _first_time(records, ahead)
        self._end = _valid(source.started_at) or first or source.modified
        if not self._old.exists:
            origin = {"from": source.tool, "path": readable(self._path.resolve())}
            yield events.RunEvent(time=self._end, name=self.name, provenance={"imported": origin})
        for record in _gathered(map(self._placed, itertools.chain(ahead, records))):
            if isinstance(record, dict):
                self._config |= record
            elif isinstance(record, MetricValues):
                yield from self._metrics(record)
            elif isinstance(record, MediaFile):
                self._store(record)
            elif isinstance(record, events.UpdateEvent):
                self._summary = masked(record).summary
            elif isinstance(record, events.MediaEvent):
                yield from self._media(record)
            elif not _take(self._old.others, _hash_of_other(record)):
                self.changed = True
                yield masked(record)
        if self._old.has_unmatched and not self.added:  # an older copy, which undoes nothing
            self._config, self._summary = {}, None
            self._source = source = replace(
                source,
                description=events.UpdateEvent(),
                ended_at=self._old.ended_at,
                exit_code=self._old.exit_code,
            )
        end = _valid(source.ended_at) or self._end
        if (update := self._update(end)) != events.UpdateEvent(time=end):
            self.changed = True
            yield update
        self.changed |= bool(self.added) or source.exit_code != self._old.exit_code
        yield events.ExitEvent(time=end, code=source.exit_code)

    def _placed(self, record: Record) -> Record:
        """With a time, and a step that can be stored."""
        if isinstance(record, MetricValues) and len(record):
            is_valid = (record.times > 0) & (record.times < MAX_TIME)
            times = np.where(is_valid, record.times, self._end)
            if not is_valid.all():
                times = np.where(is_valid, times, np.maximum.accumulate(times))
            self._end = max(self._end, times.max().item())
            return replace(record, times=times)
        if isinstance(record, events.Event) and not isinstance(record, events.UpdateEvent):
            record.time = _valid(record.time) or self._end
            self._end = max(self._end, record.time)
            if isinstance(record, events.MetricsEvent | events.MediaEvent):
                check_step(record.step or 0)
        return record

    def _metrics(self, logged: MetricValues) -> Iterator[events.Event]:
        self._keep_latest(logged)
        if self._old.exists:
            logged = logged.only(~self._old.values.match(logged))
        self.added += len(logged)
        for start in range(0, len(logged), _PART):
            part = logged.only(slice(start, start + _PART)) if len(logged) > _PART else logged
            for event in part.events() if len(part) < _PACKED_FROM else [part.pack()]:
                event.source = "import"
                yield event

    def _keep_latest(self, logged: MetricValues) -> None:
        steps, latest = np.where(logged.steps == NO_STEP, 0, logged.steps), self._latest
        order = np.arange(len(logged))
        if (steps[1:] < steps[:-1]).any():
            order = np.argsort(steps[logged.rows], kind="stable")
        last = np.full(len(logged.keys), -1)
        np.maximum.at(last, logged.columns[order], np.arange(len(logged)))
        at = order[last[last >= 0]]
        found = (
            logged.columns[at].tolist(),
            steps[logged.rows[at]].tolist(),
            logged.values[at].tolist(),
        )
        for column, step, value in zip(*found, strict=True):
            if (key := logged.keys[column]) not in latest or step >= latest[key][0]:
                latest[key] = step, value
        if len(latest) > limits.KEYS:
            raise UsageError(f"{self._path} has a run with over {limits.KEYS:,} keys.")

    def _media(self, event: events.MediaEvent) -> Iterator[events.MediaEvent]:
        if isinstance(event, Media) and event.png:
            event.file = f"media/{hashlib.sha256(event.png).hexdigest()[:32]}.png"
            self._store(MediaFile(event.file, event.png))
            event.png = None
        event = masked(event)
        if not _take(self._old.media, _hash_of_media(event)):
            self.added += 1
            yield event

    def _store(self, file: MediaFile) -> None:
        if not (self._old.folder.path / file.name).exists():
            media_files.write(self._draft.path / file.name, [file.content])

    def _update(self, time: float) -> events.UpdateEvent:
        """Only what differs from the last import, so that the user's own edits stand."""
        old = self._old.description
        config = (self._source.description.config or {}) | self._config
        given = describe([masked(replace(self._source.description, config=config))])
        update = events.UpdateEvent(time=time)
        if self._old.exists and self.name != old.name:
            update.name = self.name
        project = self._options.project or old.project or given.project
        if project and project != old.project:
            update.project = project
        for name in ("notes", "group", "command"):
            if (value := getattr(given, name)) and value != getattr(old, name):
                setattr(update, name, value)
        if tags := [tag for tag in (*given.tags, *self._options.tags) if tag not in old.tags]:
            update.add_tags = tags
        update.config = _changes(old.config, given.config)
        update.provenance = _changes(old.provenance, given.provenance)
        if self._summary is not None:
            update.summary = _changes(old.summary, self._summary)
        elif self.added:
            update.summary = _changes(old.summary, {k: v for k, (_, v) in self._latest.items()})
        return update


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any] | None:
    return {
        key: value
        for key, value in spell_non_finite(new).items()
        if key not in old or json.dumps(old[key]) != json.dumps(value)
    } or None


def _valid(time: float) -> float | None:
    return time if 0 < time < MAX_TIME else None
