"""Writes another tool's run as a log, leaving out what earlier imports have written."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tracker.analysis.description import describe
from tracker.errors import TrackerError, UsageError
from tracker.importers import limits
from tracker.importers.source_run import MAX_TIME, Config, ImportContext, Media, Scalars, SourceRun
from tracker.importers.text import readable
from tracker.importers.transaction import ImportedRun, Transaction
from tracker.logs.folder import RunFolder
from tracker.logs.reader import all_events, writer_of
from tracker.runners.probe import events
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
        before = _PreviousImports(target.data.run(run_id))
        with target.scratch() as scratch:
            draft = RunFolder(scratch / run_id)
            new = _NewEvents(source, path, context, before, draft)
            _write_log(draft, iter(new), path)
            if new.added and before.unmatched.total():
                continue  # not the same run grown longer, but another
            if new.changed:
                target.commit(draft)
        break
    if generation and not before.exist:
        context.note(f"{path} has other values than were imported before; it is a new run.")
    return ImportedRun(run_id, new.name, not before.exist, new.changed, new.added)


def _write_log(draft: RunFolder, new: Iterator[events.Event], path: Path) -> None:
    draft.path.mkdir()
    log = Log(draft.path, events.ProcessEvent(role=_ROLE))
    log.close()
    # Not `Log.write`, which drops what the disk refuses, as a job needs; an import must fail.
    with open(log.path, "ab") as file:
        if not file.tell():
            raise TrackerError(f"cannot write in {draft.path.parents[2]}.")
        for line in map(encode, new):
            if len(line) > limits.RECORD_BYTES:
                raise UsageError(f"{path} has a record of over {limits.size(limits.RECORD_BYTES)}.")
            file.write(line)


class _PreviousImports:
    """What earlier imports put in a run, without the user's own edits."""

    def __init__(self, run: RunFolder) -> None:
        logs = [log for log in run.logs() if log.name.startswith(f"{_ROLE}-")]
        logs.sort(key=lambda log: writer.time if (writer := writer_of(log)) else 0)
        self.exist = bool(logs)
        self.exit_code: int | None = None
        self.unmatched: Counter[int] = Counter()  # a source may hold the same value twice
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
                    self.exit_code = event.code
        self.description = describe(updates)

    def match(self, step: int | None, key: str, value: object) -> bool:
        """Whether the run already has this value. Each stored value matches once."""
        if not self.unmatched[found := _hash(step, key, value)]:
            return False
        self.unmatched[found] -= 1
        return True


def _content(media: events.MediaEvent) -> object:
    return media.text, media.edges, media.counts, media.file


def _hash(step: int | None, key: str, value: object) -> int:
    # Of the text, since NaN equals nothing and Python hashes -1 as it does -2.
    return hash(repr((step, key, value)))


class _NewEvents:
    """The events that bring a run up to date with its source."""

    def __init__(
        self,
        source: SourceRun,
        path: Path,
        context: ImportContext,
        before: _PreviousImports,
        draft: RunFolder,
    ) -> None:
        self._source, self._path, self._options = source, path, context.options
        self._before, self._draft = before, draft
        self._config: dict[str, Any] = {}
        self._latest: dict[str, tuple[int, float]] = {}  # each key's last step and value
        name = context.options.name or before.description.name or source.name
        self.name = masked(events.RunEvent(name=name)).name or ""
        self.added = 0
        self.changed = not before.exist

    def __iter__(self) -> Iterator[events.Event]:
        source = self._source
        records = iter(source.records())
        ahead = list(itertools.islice(records, 1000))
        times = [_valid(record.time) for record in ahead if not isinstance(record, Config)]
        end = _valid(source.started_at) or min(filter(None, times), default=source.modified)
        if not self._before.exist:
            origin = {"from": source.tool, "path": readable(self._path.resolve())}
            yield events.RunEvent(time=end, name=self.name, provenance={"imported": origin})
        for record in itertools.chain(ahead, records):
            if isinstance(record, Config):
                self._config |= record.values
                continue
            time = _valid(record.time) or end
            end = max(end, time)
            if record.step is not None and abs(record.step) >= 2**63:
                raise UsageError(f"{self._path} has a step beyond 2^63.")
            if isinstance(record, Media):
                yield from self._media(record, time)
            elif values := self._new_values(record):
                yield events.MetricsEvent(
                    time=time, step=record.step, source="import", values=values
                )
        end = _valid(source.ended_at) or end
        if (update := self._update(end)) != events.UpdateEvent(time=end):
            self.changed = True
            yield update
        self.changed |= bool(self.added) or source.exit_code != self._before.exit_code
        yield events.ExitEvent(time=end, code=source.exit_code)

    def _new_values(self, record: Scalars) -> dict[str, float]:
        new, step, latest = record.values, record.step or 0, self._latest
        for key, value in new.items():
            if key not in latest or step >= latest[key][0]:
                latest[key] = step, value
        if len(latest) > limits.KEYS:
            raise UsageError(f"{self._path} has a run with over {limits.KEYS:,} keys.")
        if self._before.exist:
            new = {k: v for k, v in new.items() if not self._before.match(record.step, k, v)}
        self.added += len(new)
        return new

    def _media(self, record: Media, time: float) -> Iterator[events.MediaEvent]:
        file = f"media/{hashlib.sha256(record.png).hexdigest()[:32]}.png" if record.png else None
        event = events.MediaEvent(time=time, step=record.step, key=record.key, kind=record.kind)
        event.text, event.edges, event.counts = record.text, record.edges, record.counts
        event.file = file
        event = masked(event)
        if self._before.match(event.step, event.key, _content(event)):
            return
        if file and record.png:
            (self._draft.path / file).parent.mkdir(exist_ok=True)
            (self._draft.path / file).write_bytes(record.png)
        self.added += 1
        yield event

    def _update(self, time: float) -> events.UpdateEvent:
        """Only what differs from the last import, so that the user's own edits stand."""
        source, old = self._source, self._before.description
        given = masked(
            events.UpdateEvent(
                project=source.project,
                notes=source.notes,
                add_tags=list(source.tags),
                config=self._config,
                provenance=source.provenance,
            )
        )
        update = events.UpdateEvent(time=time)
        if self._before.exist and self.name != old.name:
            update.name = self.name
        if (project := self._options.project or old.project or given.project) != old.project:
            update.project = project
        if given.notes and given.notes != old.notes:
            update.notes = given.notes
        if tags := [tag for tag in (*given.add_tags, *self._options.tags) if tag not in old.tags]:
            update.add_tags = tags
        update.config = _changes(old.config, given.config)
        update.provenance = _changes(old.provenance, given.provenance)
        if self.added:
            update.summary = _changes(old.summary, {k: v for k, (_, v) in self._latest.items()})
        return update


def _changes(old: Mapping[str, Any], new: dict[str, Any] | None) -> dict[str, Any] | None:
    return {
        key: value
        for key, value in spell_non_finite(new or {}).items()
        if key not in old or json.dumps(old[key]) != json.dumps(value)
    } or None


def _valid(time: float | None) -> float | None:
    return time if time and 0 < time < MAX_TIME else None
