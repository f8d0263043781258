"""The list of runs, and how a user names one of them."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.errors import UsageError
from tracker.store.connection import Connection, escaped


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


class RunEntry(NamedTuple):
    """What a list shows of a run, or picks it by. A config can be a hundred times as large."""

    id: str
    name: str
    project: str | None
    group: str | None
    status: str
    world_size: int
    steps: int
    started_at: datetime | None  # in UTC, which it does not say
    final_loss: float | None
    tags: list[str]
    archived: bool
    errors: int
    warnings: int


_LISTING = "tracker runs"
NEWEST_FIRST = "ORDER BY started_at DESC NULLS LAST, run_id"
_EXPRESSIONS = {"id": "run_id", "tags": "coalesce(tags, [])"}


def _select(connection: Connection, names: Iterable[str], where: str) -> list[tuple[Any, ...]]:
    columns = ", ".join(_EXPRESSIONS.get(name, f'"{name}"') for name in names)
    return connection.execute(f"SELECT {columns} FROM runs WHERE {where} {NEWEST_FIRST}").fetchall()


def fetch(connection: Connection, where: str = "true") -> list[RunRow]:
    """Newest first."""
    names = [column.name for column in fields(RunRow)]
    rows = [dict(zip(names, row, strict=True)) for row in _select(connection, names, where)]
    for row in rows:
        for key in ("started_at", "ended_at"):
            row[key] = row[key] and row[key].replace(tzinfo=UTC)
        for key in ("config", "summary"):
            row[key] = json.loads(row[key] or "{}")
        row["status"] = Status(row["status"])
    return [RunRow(**row) for row in rows]


def fetch_entries(connection: Connection) -> list[RunEntry]:
    """Newest first."""
    return list(map(RunEntry._make, _select(connection, RunEntry._fields, "true")))


def candidates(connection: Connection, reference: str) -> dict[str, str]:
    """The `names` that `identify` needs."""
    text = escaped(reference)
    where = f"starts_with(run_id, {text}) OR name = {text}"
    if reference == "latest":
        where += f" OR run_id = (SELECT run_id FROM runs {NEWEST_FIRST} LIMIT 1)"
    return dict(_select(connection, ("id", "name"), where))


def identify(
    reference: str, names: Mapping[str, str], nameless: Collection[str], listing: str = _LISTING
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
