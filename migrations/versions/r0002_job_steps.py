"""The job's own step on every row, each step's model, and the renames of checkpoints."""

from alembic import op

from tracker.migrations.rederive import derive_again

revision = "0002"
down_revision = "0001"

_ADDED = {
    "logs": ("saves BIGINT", "count JSON", "holdings JSON"),
    "ranks": ("job_step BIGINT",),
    "findings": ("superseded BOOLEAN",),
    "steps": ("attempt_step BIGINT", "model VARCHAR", "losses JSON"),
    "collectives": ("attempt_step BIGINT",),
    "metrics": ("attempt_step BIGINT",),
    "media": ("attempt_step BIGINT",),
    "console": ("attempt_step BIGINT",),
    "checkpoints": ("attempt_step BIGINT", "number BIGINT", "renamed_to VARCHAR"),
}


def upgrade() -> None:
    op.execute("CREATE TABLE internal.attempts (run_id VARCHAR, attempt INTEGER, start BIGINT)")
    op.execute("ALTER TABLE internal.steps DROP COLUMN job_step")
    for table, columns in _ADDED.items():
        for column in columns:
            op.execute(f"ALTER TABLE internal.{table} ADD COLUMN {column}")
    derive_again()
