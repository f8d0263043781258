"""The list of runs, and how a user names one of them."""

import json
from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.errors import UsageError
from tracker.store.connection import Connection, fetch_rows


@dataclass(frozen=True)
class RunRow:
    id: str
    name: str
    project: str | None
    group: str | None
    status: Status
    world_size: int
    steps: int
    started_at: datetime | None
    ended_at: datetime | None
    final_loss: float | None
    layout: str
    tags: list[str]
    notes: str | None
    archived: bool
    config: dict[str, Any]
    summary: dict[str, Any]
    errors: int  # findings of that severity that are not resolved
    warnings: int


_LISTING = "tracker runs"
NEWEST_FIRST = "ORDER BY started_at DESC NULLS LAST, run_id"
_COLUMNS = ", ".join(f'"{column.name}"' for column in fields(RunRow)[1:])


def fetch(connection: Connection, where: str = "true") -> list[RunRow]:
    """Newest first."""
    query = f"SELECT run_id AS id, {_COLUMNS} FROM runs WHERE {where} {NEWEST_FIRST}"
    rows = fetch_rows(connection, query)
    for row in rows:
        for key in ("started_at", "ended_at"):
            row[key] = row[key] and row[key].replace(tzinfo=UTC)
        for key in ("config", "summary"):
            row[key] = json.loads(row[key] or "{}")
        row.update(status=Status(row["status"]), tags=row["tags"] or [])
    return [RunRow(**row) for row in rows]


def identify(
    reference: str, names: dict[str, str], nameless: Collection[str], listing: str = _LISTING
) -> str:
    """The id that `reference` means. `names` gives each id's name, newest run first."""
    ids = [*names, *(run_id for run_id in nameless if run_id not in names)]
    if reference in ids:
        return reference
    if reference == "latest" and names:
        return next(iter(names))
    for run_id, name in names.items():
        if name == reference:
            return run_id
    matches = [run_id for run_id in ids if reference and run_id.startswith(reference)]
    if len(matches) > 1:
        raise UsageError(f"{reference!r} could be {phrases.listed(matches)}; give more of the id.")
    if not matches:
        raise unknown(reference, listing)
    return matches[0]


def unknown(reference: str, listing: str = _LISTING) -> UsageError:
    return UsageError(f"there is no run {reference!r}; `{listing}` lists them.")


def unreadable(run_id: str, problem: str) -> str:
    return f"run {run_id} cannot be read: {problem}"
