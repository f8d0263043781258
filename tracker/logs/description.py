"""What people said about a run: its name, tags, config and the like."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from tracker.logs.reader import Event

_MERGED = ("config", "summary", "provenance", "settings")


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

    def after(self, event: Event) -> Self:
        """This description once a `run` or `update` event has been applied."""
        changes = {key.name: event[key.name] for key in fields(self) if key.name in event}
        for key in _MERGED:
            if key in changes:
                changes[key] = getattr(self, key) | changes[key]
        tags = [*changes.get("tags", self.tags), *event.get("add_tags", ())]
        dropped = event.get("remove_tags", ())
        changes["tags"] = [tag for tag in dict.fromkeys(tags) if tag not in dropped]
        if event["type"] == "run":
            changes["started_at"] = self.started_at or event["time"]
        return replace(self, **changes)
