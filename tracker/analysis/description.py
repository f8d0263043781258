"""What people said about a run: its name, tags, config and the like."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from tracker.runners.probe.events import Event

_MERGED = ("config", "summary", "provenance", "settings")
_EDITABLE = {"name", "project", "group", "notes", "archived"}
_TAGS = {"tags", "add_tags", "remove_tags"}
_Stamp = tuple[float, str, int]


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
    settings: dict[str, Any] = field(default_factory=dict)
    # When the job last set each editable field, and each tag as `tags/<tag>`.
    said_at: dict[str, float] = field(default_factory=dict, compare=False)

    def after(self, event: Event) -> Self:
        """This description once a `run` or `update` event has been applied."""
        changes = {name: event[name] for name in _FIELDS & event.keys()}
        for key in _MERGED:
            if key in changes:
                changes[key] = getattr(self, key) | changes[key]
        tags = [*changes.get("tags", self.tags), *event.get("add_tags", ())]
        dropped = event.get("remove_tags", ())
        changes["tags"] = [tag for tag in dict.fromkeys(tags) if tag not in dropped]
        if event["type"] == "run":
            changes["started_at"] = self.started_at or event["time"]
        return replace(self, **changes)

    def edited(self, edit: Event) -> Self:
        """With a person's edit, but for what the job has set since."""
        since = {key for key, time in self.said_at.items() if time > edit["time"]}
        after = self.after({key: value for key, value in edit.items() if key not in since})
        tags = dict.fromkeys([*after.tags, *self.tags])
        kept = [tag for tag in tags if tag in (self if f"tags/{tag}" in since else after).tags]
        return replace(after, tags=kept)


_FIELDS = {key.name for key in fields(Description)} - {"said_at"}


class Chronicle:
    """The description that `run` and `update` events add up to, in whatever order logs are read.

    The latest word on each field and key wins. Only that word is kept, since a script may update
    its summary at every step.
    """

    def __init__(self, name: str) -> None:
        self._first = Description(name=name)
        # By field and key: when it was first said, when last, and what.
        self._said: dict[tuple[str, str | None], tuple[_Stamp, _Stamp, Any]] = {}
        self._others: list[tuple[_Stamp, Event]] = []  # tags and starts, which depend on the past
        self._said_at: dict[str, float] = {}
        self._launched: dict[tuple[str, str], float] = {}  # what supervisors gave, and when first
        self._description: Description | None = self._first
        self._count = 0

    def add(self, event: Event, time: float, log: str) -> None:
        self._description = None
        for name in _FIELDS & event.keys() - {"tags"}:
            entries = event[name].items() if name in _MERGED else [(None, event[name])]
            for key, value in entries:
                stamp = self._stamp(time, log)
                first, last, old = self._said.get((name, key), (stamp, stamp, value))
                newest = value if stamp >= last else old
                self._said[name, key] = (min(first, stamp), max(last, stamp), newest)
        if event["type"] == "run" or _TAGS & event.keys():
            kept = {key: event[key] for key in (*_TAGS, "type", "time") if key in event}
            self._others.append((self._stamp(time, log), kept))
        said = {name: event[name] for name in _EDITABLE & event.keys()}
        said |= {f"tags/{tag}": key for key in _TAGS for tag in event.get(key, ())}
        for key, value in said.items():
            if event["type"] == "run" and log.startswith("supervisor-"):
                # A requeue repeats its command line, which undoes no edit.
                given = (key, str(value))
                self._launched[given] = min(time, self._launched.get(given, time))
            else:
                self._said_at[key] = max(time, self._said_at.get(key, time))

    def _stamp(self, time: float, log: str) -> _Stamp:
        self._count += 1
        return time, log, self._count

    @property
    def description(self) -> Description:
        if self._description is None:
            update: Event = {"type": "update"}
            for (name, key), (*_, value) in sorted(self._said.items(), key=lambda e: e[1][0]):
                if key is None:
                    update[name] = value
                else:
                    update.setdefault(name, {})[key] = value
            description = self._first.after(update)
            for _, event in sorted(self._others, key=lambda entry: entry[0]):
                description = description.after(event)
            said_at = dict(self._said_at)
            for (key, _), time in self._launched.items():
                said_at[key] = max(time, said_at.get(key, time))
            self._description = replace(description, said_at=dict(sorted(said_at.items())))
        return self._description
