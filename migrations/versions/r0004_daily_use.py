"""Figures for each parameter and phase, logged tables and files, and a run's code."""

from alembic import op

from tracker.migrations.rederive import derive_again

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.execute(
        """CREATE TABLE internal.alerts (
            run_id VARCHAR, attempt INTEGER, rank INTEGER, time TIMESTAMP, step BIGINT,
            source VARCHAR, severity VARCHAR, title VARCHAR, text VARCHAR)"""
    )
    op.execute(
        """CREATE TABLE internal.table_rows (
            run_id VARCHAR, attempt INTEGER, rank INTEGER, step BIGINT, train_step BIGINT,
            time TIMESTAMP, key VARCHAR, number BIGINT, cells JSON, attempt_step BIGINT)"""
    )
    # more
    derive_again()
