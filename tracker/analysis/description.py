"""A run's name, tags, config and the like, folded from its `run` and `update` events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tracker.runners.probe.events import RunEvent, RunSettings, UpdateEvent
from tracker.runners.probe.record import UNSET

_Stamp = tuple[float, str, int]  # time, log, order of arrival
_REMOVED = ...  # which JSON cannot hold
_EDITABLE = ("name", "project", "group", "notes", "archived")


@dataclass(frozen=True)
class Description:
    name: str = ""
    project: str | None = None
    group: str | None = None
    notes: str | None = None
    tags: list[str] = field(default_factory=list)
    archived: bool = False
    started_at: float | None = None
    command: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    settings: RunSettings = field(default_factory=RunSettings)
    # When the job last set each editable field, and each tag as `tags/<tag>`.
    said_at: dict[str, float] = field(default_factory=dict, compare=False)

    def edited(self, edit: UpdateEvent) -> Description:
        """With a person's edit, except for what the job has set since."""
        newer = {key for key, time in self.said_at.items() if time > edit.time}
        after = describe([edit], self)
        tags = dict.fromkeys([*after.tags, *self.tags])
        return replace(
            after,
            tags=[tag for tag in tags if tag in (self if f"tags/{tag}" in newer else after).tags],
            said_at=self.said_at,
            **{name: getattr(self, name) for name in _EDITABLE if name in newer},
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"settings": self.settings.as_dict()}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Description:
        return replace(Description(**data), settings=RunSettings(**data["settings"]))


def describe(events: Iterable[UpdateEvent], start: Description | None = None) -> Description:
    """What these events add up to, taken in the order given."""
    builder = DescriptionBuilder(start or Description())
    for event in events:
        builder.add(event, time=0.0, log="")
    return replace(builder.description, said_at={})


class _Latest:
    """A dict in which the write with the latest stamp wins, and keys keep their first place."""

    def __init__(self) -> None:
        self._values: dict[str, tuple[_Stamp, Any]] = {}
        self._order: dict[str, tuple[_Stamp, int]] = {}

    def update(self, values: Mapping[str, Any] | None, stamp: _Stamp) -> None:
        for index, (key, value) in enumerate((values or {}).items()):
            if key not in self._values or stamp > self._values[key][0]:
                self._values[key] = stamp, value
            if key not in self._order or stamp < self._order[key][0]:
                self._order[key] = stamp, index

    def to_dict(self) -> dict[str, Any]:
        return {
            key: self._values[key][1] for key in sorted(self._order, key=self._order.__getitem__)
        }

    def over(self, start: dict[str, Any]) -> dict[str, Any]:
        return {key: v for key, v in (start | self.to_dict()).items() if v is not _REMOVED}


class DescriptionBuilder:
    """Gives the same description in whatever order the logs are read.

    It keeps only the latest value of each key, since a script may update its summary at every step.
    """

    def __init__(self, start: Description) -> None:
        self._start = start
        self._fields, self._settings = _Latest(), _Latest()
        self._config, self._summary, self._provenance = _Latest(), _Latest(), _Latest()
        self._tag_changes: list[tuple[_Stamp, UpdateEvent]] = []
        self._starts: list[tuple[_Stamp, float]] = []
        self._set_by_job: dict[str, float] = {}  # when last
        self._set_at_launch: dict[tuple[str, str], float] = {}  # by key and value: when first
        self._description: Description | None = start
        self._count = 0

    def add(self, event: UpdateEvent, time: float, log: str) -> None:
        self._description = None
        self._count += 1
        stamp, fields, tags = (time, log, self._count), _fields_of(event), _tags_of(event)
        self._fields.update(fields, stamp)
        self._config.update(event.config, stamp)
        self._summary.update(event.summary, stamp)
        self._config.update(dict.fromkeys(event.remove_config, _REMOVED), stamp)
        self._summary.update(dict.fromkeys(event.remove_summary, _REMOVED), stamp)
        self._provenance.update(event.provenance, stamp)
        self._settings.update(event.settings.as_dict() if event.settings else None, stamp)
        if tags or event.tags is not None:
            self._tag_changes.append((stamp, event))
        if isinstance(event, RunEvent):
            self._starts.append((stamp, event.time))
        editable = {name: value for name, value in fields.items() if name in _EDITABLE}
        for key, value in (editable | tags).items():
            if isinstance(event, RunEvent) and log.startswith("supervisor-"):
                # A requeue repeats its command line, which undoes no edit.
                given = key, str(value)
                self._set_at_launch[given] = min(time, self._set_at_launch.get(given, time))
            else:
                self._set_by_job[key] = max(time, self._set_by_job.get(key, time))

    @property
    def description(self) -> Description:
        if self._description is None:
            start, said_at = self._start, dict(self._set_by_job)
            for (key, _), time in self._set_at_launch.items():
                said_at[key] = max(time, said_at.get(key, time))
            self._description = replace(
                start,
                **self._fields.to_dict(),
                tags=self._tags(),
                started_at=start.started_at or (min(self._starts)[1] if self._starts else None),
                config=self._config.over(start.config),
                summary=self._summary.over(start.summary),
                provenance=start.provenance | self._provenance.to_dict(),
                settings=RunSettings(**start.settings.as_dict() | self._settings.to_dict()),
                said_at=dict(sorted(said_at.items())),
            )
        return self._description

    def _tags(self) -> list[str]:
        tags = self._start.tags
        for _, change in sorted(self._tag_changes, key=lambda entry: entry[0]):
            added = dict.fromkeys(
                [*(tags if change.tags is None else change.tags), *change.add_tags]
            )
            tags = [tag for tag in added if tag not in change.remove_tags]
        return tags


def _fields_of(event: UpdateEvent) -> dict[str, Any]:
    """The fields of `Description` that the event replaces. Only a text can be set to None."""
    texts = {"project": event.project, "group": event.group, "notes": event.notes}
    others = {"name": event.name, "archived": event.archived, "command": event.command}
    return {name: text for name, text in texts.items() if text is not UNSET} | {
        name: value for name, value in others.items() if value is not None
    }


def _tags_of(event: UpdateEvent) -> dict[str, str]:
    """What the event does to each tag, under the tag's key in `said_at`."""
    changes = {"set": event.tags or (), "add": event.add_tags, "remove": event.remove_tags}
    return {f"tags/{tag}": change for change, tags in changes.items() for tag in tags}
