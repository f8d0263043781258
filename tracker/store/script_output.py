"""A run's console lines, media and checkpoints, a screenful at a time."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tracker.store.connection import numbers
from tracker.store.store import Store

# Lines of one write share their time, and those of a launcher have no rank.
_LINE = """concat_ws('-', epoch_us(time), rank, number) AS id, time, rank, job_step AS step,
    stream, line AS text"""
# The items of a logged list are kept under `key.0`, `key.1` and so on.
_ITEM = r"'\.(\d{1,9})$'"
_MEDIA_KEY = f"regexp_replace(key, {_ITEM}, '')"


@dataclass(frozen=True)
class Line:
    id: str
    time: datetime
    rank: int | None
    step: int | None
    stream: str
    text: str


@dataclass(frozen=True)
class Media:
    key: str
    kind: str
    step: int
    rank: int | None
    data: dict[str, Any]


def console_lines(
    store: Store,
    run_id: str,
    ranks: list[int] | None = None,
    stream: str | None = None,
    containing: str = "",
    limit: int = 500,
) -> tuple[list[Line], int]:
    """The last lines that match, oldest first, and how many match in all."""
    rows = store.rows(
        f"""SELECT {_LINE}, count(*) OVER () AS total FROM console
        WHERE run_id = $run AND {_of_ranks(ranks)} AND contains(lower(line), lower($text))
            AND $stream IN ('', stream)
        ORDER BY time DESC, rank DESC, number DESC LIMIT {limit:d}""",
        {"run": run_id, "text": containing, "stream": stream or ""},
    )
    totals = [row.pop("total") for row in rows]
    return [Line(**row) for row in reversed(rows)], max(totals, default=0)


def lines_around(
    store: Store, run_id: str, line_id: str, ranks: list[int] | None = None, each_way: int = 250
) -> list[Line]:
    """A line among its neighbours of both streams, oldest first."""
    rows = store.rows(
        f"""WITH lines AS (
            SELECT {_LINE}, row_number() OVER (ORDER BY time, rank, number) AS place FROM console
            WHERE run_id = $run AND ({_of_ranks(ranks)} OR id = $line))
        SELECT * EXCLUDE place FROM lines
        WHERE abs(place - (SELECT min(place) FROM lines WHERE id = $line)) <= {each_way:d}
        ORDER BY place""",
        {"run": run_id, "line": line_id},
    )
    return [Line(**row) for row in rows]


def media_steps(store: Store, run_id: str) -> dict[str, list[int]]:
    """For each key of images, texts or histograms, the steps at which it was logged."""
    rows = store.rows(
        f"""SELECT {_MEDIA_KEY} AS name, list_sort(list(DISTINCT coalesce(step, 0))) AS steps
        FROM media WHERE run_id = $run GROUP BY name ORDER BY name""",
        {"run": run_id},
    )
    return {row["name"]: row["steps"] for row in rows}


def media_at(
    store: Store, run_id: str, key: str, step: int, ranks: list[int] | None, limit: int
) -> tuple[list[Media], int]:
    """The first of what was last logged up to this step, and how many there are."""
    rows = store.rows(
        f"""WITH latest AS (
            SELECT key, kind, coalesce(step, 0) AS at_step, rank, data, time FROM media
            WHERE run_id = $run AND {_MEDIA_KEY} = $key AND at_step <= $step AND {_of_ranks(ranks)}
            QUALIFY rank() OVER (ORDER BY at_step DESC, attempt DESC) = 1)
        SELECT key, kind, at_step AS step, rank, data, count(*) OVER () AS total FROM latest
        ORDER BY rank, try_cast(regexp_extract(key, {_ITEM}, 1) AS BIGINT), time LIMIT {limit:d}""",
        {"run": run_id, "key": key, "step": step},
    )
    totals = [row.pop("total") for row in rows]
    items = [Media(**row | {"data": json.loads(row["data"])}) for row in rows]
    return items, max(totals, default=0)


def _of_ranks(ranks: list[int] | None) -> str:
    return f"rank IN {numbers(ranks)}" if ranks else "true"


def checkpoints(store: Store, run_id: str, limit: int = 20) -> list[dict[str, Any]]:
    """The latest checkpoints: step, rank, path and bytes."""
    return store.rows(
        f"""SELECT step, rank, path, bytes FROM checkpoints WHERE run_id = $run
        ORDER BY attempt DESC, step DESC, rank LIMIT {limit:d}""",
        {"run": run_id},
    )
