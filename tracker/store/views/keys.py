"""Columns that mean the same in every view."""

from tracker.store.view import Column

RUN = Column("run_id", "VARCHAR", "The run's id.")
ATTEMPT = Column("attempt", "INTEGER", "The start of the job, from 0.")
RANK = Column("rank", "INTEGER", "The global rank; null for a driver or an import.")
TIME = Column("time", "TIMESTAMP", "When it was recorded, in UTC.")
MODEL = Column("model", "VARCHAR", "Tells several models apart.")
PARAMETER = Column("parameter", "VARCHAR", "Its name in the unwrapped model.")
PROCESS = (RUN, ATTEMPT, RANK)
JOB_STEP = Column(
    "job_step",
    "BIGINT",
    "The job's own step, which carries on over a restart.",
    "attempt_step + if(rank IS NULL, 0, coalesce(start, 0))",
)


def placed(table: str) -> str:
    """A source from which `JOB_STEP` can be read."""
    return f"{table} LEFT JOIN internal.attempts USING (run_id, attempt)"
