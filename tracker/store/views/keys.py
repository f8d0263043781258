"""Columns that mean the same in every view."""

from tracker.store.view import Column

RUN = Column("run_id", "VARCHAR", "The run's id.")
ATTEMPT = Column("attempt", "INTEGER", "The start of the job, from 0.")
RANK = Column("rank", "INTEGER", "The global rank; null for a driver or an import.")
TIME = Column("time", "TIMESTAMP", "When it was recorded, in UTC.")
MODEL = Column("model", "VARCHAR", "Tells several models apart.")
PARAMETER = Column("parameter", "VARCHAR", "Its name in the unwrapped model.")
PROCESS = (RUN, ATTEMPT, RANK)
