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
    for table, columns in {
        "sources": "path VARCHAR, role VARCHAR, digest VARCHAR, text VARCHAR, note VARCHAR",
        "diffs": "git_commit VARCHAR, path VARCHAR, diff VARCHAR, note VARCHAR",
        "packages": "name VARCHAR, version VARCHAR, source VARCHAR",
        "environment": "key VARCHAR, value VARCHAR",
    }.items():
        recorded = "run_id VARCHAR, attempt INTEGER, time TIMESTAMP"
        op.execute(f"CREATE TABLE internal.{table} ({recorded}, {columns})")
    op.execute("ALTER TABLE internal.attempts ADD COLUMN data_ranks INTEGER[]")
    op.execute("ALTER TABLE internal.steps ADD COLUMN samples BIGINT")
    op.execute("ALTER TABLE internal.steps ADD COLUMN tokens BIGINT")
    op.execute(
        """CREATE TABLE internal.wholes (run_id VARCHAR, attempt INTEGER, model VARCHAR,
        parameter VARCHAR, stage INTEGER, position INTEGER, note VARCHAR, ranks INTEGER[],
        updating_ranks INTEGER[])"""
    )
    op.execute(
        """CREATE TABLE internal.phases (run_id VARCHAR, attempt INTEGER, rank INTEGER, step BIGINT,
        on_gpu BOOLEAN, data BIGINT, forward BIGINT, backward BIGINT, optimizer BIGINT,
        waiting BIGINT, other BIGINT)"""
    )
    op.execute(
        """CREATE TABLE internal.norm_lists (run_id VARCHAR, attempt INTEGER, rank INTEGER,
        step BIGINT, attempt_step BIGINT, names VARCHAR, update_error DOUBLE,
        after_clipping BOOLEAN, grad_norms USMALLINT[], update_norms USMALLINT[],
        weight_norms USMALLINT[])"""
    )
    op.execute("ALTER TABLE internal.parameter_tables ADD COLUMN offsets BIGINT[][]")
    op.execute(
        """CREATE TABLE internal.ends (run_id VARCHAR, attempt INTEGER, rank INTEGER,
        is_logged BOOLEAN, step BIGINT, time TIMESTAMP)"""
    )
    derive_again()
