"""The runs that a monitoring system should see, each with its latest step."""

import time
from dataclasses import dataclass

from tracker.store.connection import literal
from tracker.store.store import Store

ENDED_WITHIN_S = 15 * 60  # long enough for a scrape, and a rule, to notice how a run ended
_RECENT_STEPS = 1000  # in which a loss is looked for


@dataclass(frozen=True)
class LiveRun:
    run_id: str
    name: str
    project: str | None
    status: str
    steps: int
    started: float | None  # Unix time
    last_step: float | None  # Unix time; of a run that only logs, that of its last value
    loss: float | None  # at the last step, as the mean over the ranks that have reported it
    findings: list[tuple[str, str, int]]  # kind, severity, and how many are unresolved


def live_runs(store: Store) -> list[LiveRun]:
    store.sync()
    runs = store.rows(
        "SELECT run_id, name, project, status, steps, epoch(started_at) AS started, final_loss "
        f"FROM runs WHERE ended_at IS NULL OR epoch(ended_at) > {time.time() - ENDED_WITHIN_S} "
        "ORDER BY started_at, run_id"
    )
    if not runs:
        return []
    chosen = f"run_id IN ({', '.join(literal(run['run_id']) for run in runs)})"
    latest = store.rows(
        f"""SELECT run_id, arg_max(loss, (attempt, step)) AS loss, epoch(max(time)) AS time FROM (
            SELECT run_id, attempt, step, avg(loss) AS loss, max(time) AS time FROM steps
            JOIN (SELECT run_id, steps AS reached FROM runs) USING (run_id)
            WHERE {chosen} AND job_step > reached - {_RECENT_STEPS} GROUP BY ALL
        ) GROUP BY run_id"""
    )
    last = {row["run_id"]: (row["time"], row["loss"]) for row in latest}
    if only_log := [literal(run["run_id"]) for run in runs if run["run_id"] not in last]:
        logged = store.rows(
            "SELECT run_id, epoch(max(time)) AS time FROM metrics "
            f"WHERE run_id IN ({', '.join(only_log)}) GROUP BY run_id"
        )
        last |= {row["run_id"]: (row["time"], None) for row in logged}
    findings = store.rows(
        "SELECT run_id, kind, severity, count(*) AS number FROM findings "
        f"WHERE {chosen} AND NOT resolved GROUP BY ALL ORDER BY ALL"
    )
    found = []
    for run in runs:
        final_loss, (at, loss) = run.pop("final_loss"), last.get(run["run_id"], (None, None))
        own = (one for one in findings if one["run_id"] == run["run_id"])
        counts = [(one["kind"], one["severity"], one["number"]) for one in own]
        found.append(
            LiveRun(**run, last_step=at, loss=final_loss if loss is None else loss, findings=counts)
        )
    return found
