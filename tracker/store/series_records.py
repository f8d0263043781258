"""A run's console lines, media and checkpoints, a screenful at a time."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tracker.store import Store

# Lines of one write share their time, and those of a launcher have no rank.
_LINE = """concat_ws('-', epoch_us(time), rank, number) AS id, time, rank, train_step AS step,
    stream, line AS text"""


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
    step: int | None
    data: dict[str, Any]


def console_lines(
    store: Store,
    run_id: str,
    ranks: list[int] | None = None,
    stream: str | None = None,
    containing: str = "",
    most: int = 500,
) -> tuple[list[Line], int]:
    """The last lines that match, oldest first, and how many match in all."""
    filters = ["run_id = $run", "contains(lower(line), lower($text))"]
    params = {"run": run_id, "text": containing}
    if ranks:
        filters.append(f"rank IN ({', '.join(f'{rank:d}' for rank in ranks)})")
    if stream:
        filters.append("stream = $stream")
        params["stream"] = stream
    rows = store.rows(
        f"""SELECT {_LINE}, count(*) OVER () AS total FROM console
        WHERE {" AND ".join(filters)} ORDER BY time DESC, rank DESC, number DESC LIMIT {most:d}""",
        params,
    )
    totals = [row.pop("total") for row in rows]
    return [Line(**row) for row in reversed(rows)], max(totals, default=0)


def lines_around(
    store: Store, run_id: str, line_id: str, ranks: list[int] | None = None, each_way: int = 250
) -> list[Line]:
    """A line among its neighbours of both streams, oldest first."""
    chosen = f"rank IN ({', '.join(f'{rank:d}' for rank in ranks)})" if ranks else "true"
    rows = store.rows(
        f"""WITH lines AS (
            SELECT {_LINE}, row_number() OVER (ORDER BY time, rank, number) AS place FROM console
            WHERE run_id = $run AND ({chosen} OR id = $line))
        SELECT * EXCLUDE place FROM lines
        WHERE abs(place - (SELECT min(place) FROM lines WHERE id = $line)) <= {each_way:d}
        ORDER BY place""",
        {"run": run_id, "line": line_id},
    )
    return [Line(**row) for row in rows]


def media_steps(store: Store, run_id: str) -> dict[str, list[int]]:
    """For each key of an image, a text or a histogram, the steps at which it was logged."""
    rows = store.rows(
        """SELECT key, list_sort(list(DISTINCT coalesce(step, 0))) AS steps FROM media
        WHERE run_id = $run GROUP BY key ORDER BY key""",
        {"run": run_id},
    )
    return {row["key"]: row["steps"] for row in rows}


def media_at(store: Store, run_id: str, key: str, step: int, most: int = 16) -> list[Media]:
    rows = store.rows(
        f"""SELECT key, kind, step, data FROM media
        WHERE run_id = $run AND key = $key AND coalesce(step, 0) = $step LIMIT {most:d}""",
        {"run": run_id, "key": key, "step": step},
    )
    return [Media(**row | {"data": json.loads(row["data"])}) for row in rows]


def checkpoints(store: Store, run_id: str, most: int = 20) -> list[dict[str, Any]]:
    """The latest checkpoints: step, rank, path and bytes."""
    return store.rows(
        f"""SELECT step, rank, path, bytes FROM checkpoints WHERE run_id = $run
        ORDER BY attempt DESC, step DESC, rank LIMIT {most:d}""",
        {"run": run_id},
    )
