"""Writes another tool's run as a log."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracker.errors import TrackerError, UsageError
from tracker.importers import limits
from tracker.importers.earlier import ROLE, Earlier, content
from tracker.importers.records import (
    LAST_TIME,
    Config,
    Imported,
    Media,
    Reading,
    Scalars,
    SourceRun,
)
from tracker.importers.staging import Staging
from tracker.importers.text_files import readable, size
from tracker.logs.folder import RunFolder
from tracker.runners.probe.log import Log, encode, spell_non_finite
from tracker.runners.probe.masking import masked_event

_Event = dict[str, Any]


def write_run(source: SourceRun, origin: Path, staging: Staging, reading: Reading) -> Imported:
    """Add to the source's run whatever it does not have yet."""
    for generation in itertools.count():
        identity = f"{source.tool}\n{source.identity}\n{generation}"
        run_id = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:10]
        earlier = Earlier(staging.data.run(run_id))
        with staging.scratch() as scratch:
            staged = RunFolder(scratch / run_id)
            translation = _Translation(source, origin, reading, earlier, staged)
            _write_log(staged, translation.events(), origin)
            if translation.added and earlier.untaken:
                continue  # not the same run grown longer, but another
            if translation.changed:
                staging.publish(staged)
        if generation and not earlier.exists:
            reading.note(f"{origin} has other values than were imported before; it is a new run.")
        break
    return Imported(
        run_id, translation.name, not earlier.exists, translation.changed, translation.added
    )


def _write_log(staged: RunFolder, events: Iterator[_Event], origin: Path) -> None:
    staged.path.mkdir()
    log = Log(staged.path, ROLE)
    log.close()
    # Not `Log.write`, which drops what the disk refuses, as a job needs; an import must fail.
    with open(log.path, "ab") as file:
        if not file.tell():
            raise TrackerError(f"cannot write in {staged.path.parents[2]}.")
        for event in events:
            line = encode({key: value for key, value in event.items() if value is not None})
            if len(line) > limits.RECORD_BYTES:
                raise UsageError(f"{origin} has a record of over {size(limits.RECORD_BYTES)}.")
            file.write(line)


class _Translation:
    """The events that bring a run up to date with its source."""

    def __init__(
        self, source: SourceRun, origin: Path, reading: Reading, earlier: Earlier, staged: RunFolder
    ) -> None:
        self._source, self._origin, self._options = source, origin, reading.options
        self._earlier, self._staged = earlier, staged
        self._config = dict(source.description.get("config", {}))
        self._latest: dict[str, tuple[int, float]] = {}  # each key's last step and value
        name = reading.options.name or earlier.description.name or source.name
        self.name: str = masked_event("run", {"name": name})["name"]
        self.added = 0
        self.changed = not earlier.exists

    def events(self) -> Iterator[_Event]:
        source = self._source
        records = iter(source.records())
        ahead = list(itertools.islice(records, 1000))
        times = [_valid(record.time) for record in ahead if not isinstance(record, Config)]
        start = _valid(source.started_at) or min(filter(None, times), default=source.modified)
        end = start
        if not self._earlier.exists:
            provenance = {
                "imported": {"from": source.tool, "path": readable(self._origin.resolve())}
            }
            yield {"type": "run", "time": start, "name": self.name, "provenance": provenance}
        for record in itertools.chain(ahead, records):
            if isinstance(record, Config):
                self._config |= record.values
                continue
            time = _valid(record.time) or end
            end = max(end, time)
            if record.step is not None and abs(record.step) >= 2**63:
                raise UsageError(f"{self._origin} has a step beyond 2^63.")
            event = self._scalars(record) if isinstance(record, Scalars) else self._media(record)
            if event:
                yield {"type": event.pop("type"), "time": time, "step": record.step, **event}
        end = _valid(source.ended_at) or end
        if changes := self._changes():
            yield {"type": "update", "time": end, **changes}
        self.changed |= bool(self.added or changes) or source.exit_code != self._earlier.exit_code
        yield {"type": "exit", "time": end, "code": source.exit_code}

    def _scalars(self, record: Scalars) -> _Event | None:
        new, step = {}, record.step or 0
        for key, value in record.values.items():
            if key not in self._latest or step >= self._latest[key][0]:
                self._latest[key] = step, value
            if not self._earlier.take(record.step, key, value):
                new[key] = value
        if len(self._latest) > limits.KEYS:
            raise UsageError(f"{self._origin} has a run with over {limits.KEYS:,} keys.")
        self.added += len(new)
        return {"type": "metrics", "source": "import", "values": new} if new else None

    def _media(self, record: Media) -> _Event | None:
        event = {"type": "media", "key": record.key, "kind": record.kind, **record.fields}
        event = masked_event("media", event)
        if record.png:
            event["file"] = f"media/{hashlib.sha256(record.png).hexdigest()[:32]}.png"
        if self._earlier.take(record.step, record.key, content(event)):
            return None
        if record.png:
            path = self._staged.path / event["file"]
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(record.png)
        self.added += 1
        return event

    def _changes(self) -> dict[str, Any]:
        """Only what differs from the last import, so that the user's own edits stand."""
        before = self._earlier.description
        given = masked_event("update", {**self._source.description, "config": self._config})
        texts = {
            "name": self.name if self._earlier.exists else None,
            "project": self._options.project or before.project or given.get("project"),
            "notes": given.get("notes"),
        }
        changes: dict[str, Any] = {k: v for k, v in texts.items() if v != getattr(before, k)}
        tags = [*given.get("tags", ()), *self._options.tags]
        changes["add_tags"] = [tag for tag in tags if tag not in before.tags]
        mappings = {
            "config": given["config"],
            "provenance": given.get("provenance", {}),
            "summary": {key: value for key, (_, value) in self._latest.items() if self.added},
        }
        for name, mapping in mappings.items():
            old = getattr(before, name)
            changes[name] = {
                key: value
                for key, value in spell_non_finite(mapping).items()
                if key not in old or json.dumps(old[key]) != json.dumps(value)
            }
        return {name: change for name, change in changes.items() if change}


def _valid(time: float | None) -> float | None:
    return time if time and 0 < time < LAST_TIME else None
