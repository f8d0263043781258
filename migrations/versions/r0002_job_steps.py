"""The job's own step on every row, each step's model, and the renames of checkpoints."""

from alembic import op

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
    # A position beyond its log's end makes the next sync derive that run again, in one commit.
    op.execute(f"UPDATE internal.logs SET position = {2**63 - 1}")
    op.execute("UPDATE internal.imports SET signature = '', settled = NULL, assessment = ''")
    op.execute("DELETE FROM internal.assessments")
