"""How fast a run has been stepping lately."""

from dataclasses import dataclass

from tracker.analysis.assessment import Assessment
from tracker.store.connection import literal
from tracker.store.store import Store

_RECENT_STEPS = 100


@dataclass(frozen=True)
class Pace:
    last_step_at: float
    seconds_per_step: float | None  # None until there are two steps


def pace(store: Store, run: Assessment) -> Pace | None:
    """Over the latest steps of the last attempt: the optimizer's, or else those of `log`."""
    view, step = ("steps", "job_step") if run.updates else ("metrics", "step")
    [row] = store.rows(
        f"""SELECT max(ended) AS last,
            (max(ended) - min(ended)) / nullif(max(number) - min(number), 0) AS seconds
        FROM (SELECT {step} AS number, epoch(max(time)) AS ended FROM {view}
            WHERE run_id = {literal(run.run_id)} AND {step} >= {run.steps - _RECENT_STEPS:d}
            AND coalesce(attempt, 0) = {max(run.attempts - 1, 0):d} GROUP BY number)"""
    )
    return None if row["last"] is None else Pace(row["last"], row["seconds"])
