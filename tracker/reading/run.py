"""One stored run, with the attributes of a run in W&B's API."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import pandas as pd

from tracker.analysis.assessment import Status
from tracker.analysis.description import Description, describe
from tracker.analysis.findings import Finding
from tracker.api.media import Histogram, Media
from tracker.reading.errors import ApiError
from tracker.reading.files import File, find_file, list_files, read_table
from tracker.reading.history import History, Request
from tracker.reading.listing import Listing
from tracker.reading.summary import Summary
from tracker.reading.values import with_floats
from tracker.runners.probe.events import UpdateEvent
from tracker.runners.probe.instruments.script.values import plain
from tracker.store import RunRow

ENTITY = "local"  # W&B's paths begin with one; any is accepted
NO_PROJECT = "uncategorized"  # as in W&B


class Run:
    """As it was when it was listed. Only its history follows a run that is still going."""

    entity = ENTITY
    url = sweep = None

    def __init__(self, row: RunRow, listing: Listing) -> None:
        self.row, self._listing = row, listing
        self.id, self.name, self.project = row.id, row.name, row.project or NO_PROJECT
        self.group, self.notes, self.tags = row.group, row.notes, list(row.tags)
        self.status, self.steps, self.final_loss = row.status.value, row.steps, row.final_loss
        self.errors, self.warnings = row.errors, row.warnings

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = with_floats(self.row.config)
        return config

    @cached_property
    def summary(self) -> Summary:
        return Summary(self._stored_summary(), self.update)

    @property
    def summary_metrics(self) -> dict[str, Any]:
        return dict(self.summary)

    def _stored_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = with_floats(self.row.summary)
        if last := self._listing.last_rows.get(self.id):
            if not last["is_logged"] and self.final_loss is not None:  # only the probe saw it
                summary.setdefault("loss", self.final_loss)
            began = self.row.started_at.timestamp() if self.row.started_at else last["time"]
            summary |= {"_step": last["step"], "_runtime": last["time"] - began}
            summary["_timestamp"] = last["time"]
        return summary

    @property
    def state(self) -> str:
        """`status`, in W&B's words."""
        if self.row.status is Status.HUNG:
            return "running" if self.row.ended_at is None else "killed"
        return "crashed" if self.row.status is Status.LOST else self.status

    @property
    def path(self) -> list[str]:
        return [self.entity, self.project, self.id]

    @property
    def display_name(self) -> str:
        return self.name

    @property
    def job_type(self) -> Any:
        return self.config.get("job_type")

    @property
    def created_at(self) -> str | None:
        return f"{self.row.started_at:%Y-%m-%dT%H:%M:%SZ}" if self.row.started_at else None

    @property
    def last_heard(self) -> datetime:
        return self.row.ended_at or datetime.now(UTC)

    @property
    def duration(self) -> float | None:
        """Seconds from its start to its end, or until now."""
        started = self.row.started_at
        return (self.last_heard - started).total_seconds() if started else None

    @property
    def lastHistoryStep(self) -> int:
        step: int = self._listing.last_rows.get(self.id, {"step": -1})["step"]
        return step

    @property
    def metadata(self) -> dict[str, Any]:
        """The command, the host, the commit and the versions."""
        origin = self._listing.origins[self.id]
        return {"command": origin["command"], **json.loads(origin["provenance"] or "{}")}

    @property
    def host(self) -> str | None:
        return self.metadata.get("host")

    @property
    def findings(self) -> list[Finding]:
        """The root cause first."""
        return list(self._listing.store.assessment(self.id).findings)

    def history(
        self,
        samples: int | None = 500,
        keys: Sequence[str] | None = None,
        x_axis: str = "_step",
        pandas: bool = True,
        stream: str = "default",
        *,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> Any:
        """Evenly spaced rows, or all if `samples` is None. With `keys`, rows that have them all."""
        request = Request.checked(samples, keys, x_axis, stream, rank=rank, attempt=attempt)
        history = History.read(self._listing, [self.row], request)
        return history.frame() if pandas else history.records()

    def scan_history(
        self,
        keys: Sequence[str] | None = None,
        page_size: int = 1000,
        min_step: int | None = None,
        max_step: int | None = None,
        use_cache: bool = True,
        *,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> Iterable[dict[str, Any]]:
        """Every row from `min_step` up to, but without, `max_step`."""
        limits = {"rank": rank, "attempt": attempt, "min_step": min_step, "max_step": max_step}
        return _Scan(
            self._listing, self.row, Request.checked(None, keys, "_step", "default", **limits)
        )

    def table(self, key: str, step: int | None = None) -> pd.DataFrame:
        """The rows of the tables logged under `key`: at one step, or at every step."""
        self._listing.refresh([self.row])
        return read_table(self._listing.store, self.id, key, step)

    def file(self, name: str) -> File:
        self._listing.refresh([self.row])
        return find_file(self._listing.store, self.id, name)

    def files(self, names: Sequence[str] | None = None, per_page: int = 50) -> list[File]:
        """What the script saved, or put in `run.dir`."""
        self._listing.refresh([self.row])
        return list_files(self._listing.store, self.id, names)

    def update(self) -> None:
        """Store the changes to `name`, `notes`, `group`, `tags`, `config` and `summary`."""
        row, update = self.row, UpdateEvent()
        if not str(self.name or "").strip():
            raise ApiError("a run's name cannot be empty.")
        texts: dict[str, Any] = {"name": self.name, "notes": self.notes, "group": self.group}
        for name, text in texts.items():
            if text != getattr(row, name):
                setattr(update, name, None if text is None else str(text))
        tags = [self.tags] if isinstance(self.tags, str) else list(map(str, self.tags))
        update.add_tags = tuple(tag for tag in tags if tag not in row.tags)
        update.remove_tags = tuple(tag for tag in row.tags if tag not in tags)
        update.config = _changes(with_floats(row.config), self.config)
        update.summary = _changes(self._stored_summary(), self.summary)
        update.remove_config = tuple(sorted(row.config.keys() - self.config.keys()))
        update.remove_summary = tuple(sorted(row.summary.keys() - self.summary.keys()))
        if update != UpdateEvent():
            self._listing.store.data.run(self.id).edit(update)
            # Not read back: what the job has set meanwhile would be undone by the next update.
            now = describe([update], Description(config=row.config, summary=row.summary))
            self.row = replace(row, tags=tags, config=now.config, summary=now.summary, **texts)

    save = update

    def __repr__(self) -> str:
        return f"<Run {'/'.join(self.path)} ({self.state})>"


class _Scan:
    """Can be gone through more than once, as W&B's can."""

    def __init__(self, listing: Listing, row: RunRow, request: Request) -> None:
        self._arguments = listing, row, request

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return History.scan(*self._arguments)


def _storable(value: Any) -> Any:
    if isinstance(value, Histogram) and value.problem is None:
        return {"_type": "histogram", "bins": value.bins, "values": value.histogram}
    if isinstance(value, Media):
        raise ApiError(f"this {type(value).__name__} cannot be added to a stored run.")
    return value


def _changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any] | None:
    return {
        key: value
        for key, value in plain({key: _storable(value) for key, value in now.items()}).items()
        if key not in stored or json.dumps(stored[key]) != json.dumps(value)
    } or None
