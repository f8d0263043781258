"""The tensors of each checkpoint that was saved or loaded."""

from alembic import op

from tracker.migrations.rederive import derive_again

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for column in ("digest VARCHAR", "digests UBIGINT[]", "keys VARCHAR[]"):
        op.execute(f"ALTER TABLE internal.checkpoints ADD COLUMN {column}")
    op.execute(
        """CREATE TABLE internal.loads (
            run_id VARCHAR, attempt INTEGER, rank INTEGER, time TIMESTAMP, attempt_step BIGINT,
            step BIGINT, path VARCHAR, digest VARCHAR, digests UBIGINT[], distributed BOOLEAN)"""
    )
    derive_again()
