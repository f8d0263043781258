"""What a run has logged besides numbers: by kind, key and step."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tracker.store.connection import numbers
from tracker.store.store import Store

_ITEM = re.compile(r"(.+)\.([0-9]{1,9})", re.DOTALL)  # of a logged list: `key.0`, `key.1`, ...
_NOT_LISTED = ("table", "histogram")  # where `layers.0` is more often a name of its own

# By kind, and then by the name that the script gave: the keys that are stored.
Keys = dict[str, dict[str, list[str]]]


@dataclass(frozen=True)
class Media:
    key: str
    kind: str
    step: int
    rank: int | None
    data: dict[str, Any]


@dataclass(frozen=True)
class Selection:
    """What a run has logged of one kind under some keys."""

    run_id: str
    kind: str
    keys: Sequence[str]
    ranks: Sequence[int] = ()

    @property
    def condition(self) -> str:
        keys = ", ".join(f"$key{index}" for index in range(len(self.keys)))
        return f"run_id = $run AND kind = $kind AND key IN ({keys}) AND {of_ranks(self.ranks)}"

    @property
    def parameters(self) -> dict[str, Any]:
        keys = {f"key{index}": key for index, key in enumerate(self.keys)}
        return {"run": self.run_id, "kind": self.kind} | keys


def of_ranks(ranks: Collection[int] | None) -> str:
    return f"rank IN {numbers(ranks)}" if ranks else "true"


def has_media(store: Store, run_id: str) -> bool:
    return bool(store.rows("SELECT 1 FROM media WHERE run_id = ? LIMIT 1", [run_id]))


def media_keys(store: Store, run_id: str) -> Keys:
    keys: Keys = {}
    for row in store.rows("SELECT DISTINCT kind, key FROM media WHERE run_id = ?", [run_id]):
        item = None if row["kind"] in _NOT_LISTED else _ITEM.fullmatch(row["key"])
        name = item[1] if item else row["key"]
        keys.setdefault(row["kind"], {}).setdefault(name, []).append(row["key"])
    return keys


def media_steps(store: Store, chosen: Selection) -> list[int]:
    (row,) = store.rows(
        f"SELECT list(DISTINCT coalesce(step, 0)) AS steps FROM media WHERE {chosen.condition}",
        chosen.parameters,
    )
    return sorted(row["steps"] or ())


def media_at(store: Store, chosen: Selection, step: int, limit: int) -> tuple[list[Media], int]:
    """The first of what the last attempt to reach this step logged there, and how many in all."""
    rows = store.rows(
        f"""WITH latest AS (
            SELECT key, kind, rank, data, time FROM media
            WHERE {chosen.condition} AND {at_step(step)}
            QUALIFY attempt = max(attempt) OVER ())
        SELECT key, kind, {step:d} AS step, rank, data, count(*) OVER () AS total FROM latest
        ORDER BY rank, length(key), key, time LIMIT {limit:d}""",
        chosen.parameters,
    )
    totals = [row.pop("total") for row in rows]
    return list(map(_media, rows)), max(totals, default=0)


def media_over(store: Store, chosen: Selection, steps: Sequence[int]) -> list[Media]:
    """One item for each of these steps: the last of the lowest rank."""
    rows = store.rows(
        f"""SELECT key, kind, step, rank, data FROM media
        WHERE {chosen.condition} AND step IN {numbers(steps)}
        QUALIFY rank IS NOT DISTINCT FROM min(rank) OVER () AND 1 = row_number() OVER (
            PARTITION BY step, rank ORDER BY attempt DESC, time DESC)
        ORDER BY step""",
        chosen.parameters,
    )
    return list(map(_media, rows))


def at_step(step: int) -> str:
    """What has no step counts as step 0. Not by `coalesce`, which would read every file."""
    return f"step = {step:d}" if step else "(step = 0 OR step IS NULL)"


def _media(row: dict[str, Any]) -> Media:
    return Media(**row | {"data": json.loads(row["data"])})
