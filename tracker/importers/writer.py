"""Writes another tool's run as a log, leaving out what earlier imports have written."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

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
    SourceRun,
)
from tracker.importers.text import readable
from tracker.importers.transaction import ImportedRun, Transaction
from tracker.logs.folder import RunFolder
from tracker.logs.reader import all_events, writer_of
from tracker.runners.probe import events
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.log import Log, encode, spell_non_finite
from tracker.runners.probe.masking import masked

_ROLE = "import"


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
            if new.added and old.unmatched.total():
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
        self.unmatched: Counter[int] = Counter()  # a source may hold the same value twice
        self.others: Counter[int] = Counter()  # console lines, system samples and the like
        self.folder = run
        updates = []
        for event in itertools.chain.from_iterable(map(all_events, logs)):
            match event:
                case events.MetricsEvent():
                    self.unmatched.update(_hash(event.step, *item) for item in event.values.items())
                case events.MediaEvent():
                    self.unmatched[_hash(event.step, event.key, _content(event))] += 1
                case events.UpdateEvent():
                    updates.append(event)
                case events.ExitEvent():
                    self.exit_code, self.ended_at = event.code, event.time
                case _:
                    self.others[_hash_of_other(event)] += 1
        self.description = describe(updates)

    def match(self, step: int | None, key: str, value: object) -> bool:
        """Whether the run already has this value. Each stored value matches once."""
        return _take(self.unmatched, _hash(step, key, value))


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


def _content(media: events.MediaEvent) -> object:
    rows = spell_non_finite(media.rows)  # as a log gives them back
    return media.text, media.edges, media.counts, media.file, media.first_row, rows


def _hash(step: int | None, key: str, value: object) -> int:
    # Of the text, since NaN equals nothing and Python hashes -1 as it does -2.
    return hash(repr((step, key, value)))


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
        self.added = 0
        self.changed = not old.exists

    def __iter__(self) -> Iterator[events.Event]:
        source = self._source
        masked(source.description)  # its secrets are then known wherever else they turn up
        records = iter(source.records())
        ahead = list(itertools.islice(records, 1000))
        times = [_valid(record.time) for record in ahead if isinstance(record, events.Event)]
        end = _valid(source.started_at) or min(filter(None, times), default=source.modified)
        if not self._old.exists:
            origin = {"from": source.tool, "path": readable(self._path.resolve())}
            yield events.RunEvent(time=end, name=self.name, provenance={"imported": origin})
        for record in itertools.chain(ahead, records):
            if isinstance(record, dict):
                self._config |= record
            elif isinstance(record, MediaFile):
                self._store(record)
            elif isinstance(record, events.UpdateEvent):
                self._summary = masked(record).summary
            else:
                record.time = _valid(record.time) or end
                end = max(end, record.time)
                yield from self._new(record)
        if self._old.unmatched.total() and not self.added:  # an older copy, which undoes nothing
            self._config, self._summary = {}, None
            self._source = source = replace(
                source,
                description=events.UpdateEvent(),
                ended_at=self._old.ended_at,
                exit_code=self._old.exit_code,
            )
        end = _valid(source.ended_at) or end
        if (update := self._update(end)) != events.UpdateEvent(time=end):
            self.changed = True
            yield update
        self.changed |= bool(self.added) or source.exit_code != self._old.exit_code
        yield events.ExitEvent(time=end, code=source.exit_code)

    def _new(self, event: events.Event) -> Iterable[events.Event]:
        if isinstance(event, events.MetricsEvent | events.MediaEvent):
            if event.step is not None and abs(event.step) >= 2**63:
                raise UsageError(f"{self._path} has a step beyond 2^63.")
            if isinstance(event, events.MediaEvent):
                return self._media(event)
            return self._metrics(event)
        if _take(self._old.others, _hash_of_other(event)):
            return ()
        self.changed = True
        return (masked(event),)

    def _metrics(self, event: events.MetricsEvent) -> Iterator[events.MetricsEvent]:
        new, step, latest = event.values, event.step or 0, self._latest
        for key, value in new.items():
            if key not in latest or step >= latest[key][0]:
                latest[key] = step, value
        if len(latest) > limits.KEYS:
            raise UsageError(f"{self._path} has a run with over {limits.KEYS:,} keys.")
        if self._old.exists:
            new = {k: v for k, v in new.items() if not self._old.match(event.step, k, v)}
        if new:
            self.added += len(new)
            event.source, event.values = "import", new
            yield event

    def _media(self, event: events.MediaEvent) -> Iterator[events.MediaEvent]:
        if isinstance(event, Media) and event.png:
            event.file = f"media/{hashlib.sha256(event.png).hexdigest()[:32]}.png"
            self._store(MediaFile(event.file, event.png))
            event.png = None
        event = masked(event)
        if not self._old.match(event.step, event.key, _content(event)):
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
