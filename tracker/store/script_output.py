"""A run's console lines and checkpoints, a screenful at a time."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tracker.store.logged_media import of_ranks
from tracker.store.store import Store

# Lines of one write share their time, and those of a launcher have no rank.
_LINE = """concat_ws('-', epoch_us(time), rank, number) AS id, time, rank, job_step AS step,
    stream, line AS text"""


@dataclass(frozen=True)
class Line:
    id: str
    time: datetime
    rank: int | None
    step: int | None
    stream: str
    text: str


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
        WHERE run_id = $run AND {of_ranks(ranks)} AND contains(lower(line), lower($text))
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
            WHERE run_id = $run AND ({of_ranks(ranks)} OR id = $line))
        SELECT * EXCLUDE place FROM lines
        WHERE abs(place - (SELECT min(place) FROM lines WHERE id = $line)) <= {each_way:d}
        ORDER BY place""",
        {"run": run_id, "line": line_id},
    )
    return [Line(**row) for row in rows]


def checkpoints(store: Store, run_id: str, limit: int = 20) -> list[dict[str, Any]]:
    """The latest checkpoints: step, rank, path and bytes."""
    return store.rows(
        f"""SELECT step, rank, path, bytes FROM checkpoints WHERE run_id = $run
        ORDER BY attempt DESC, step DESC, rank LIMIT {limit:d}""",
        {"run": run_id},
    )
