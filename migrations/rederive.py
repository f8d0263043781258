"""For a revision whose new columns can be filled only from the logs."""

from alembic import op


def derive_again() -> None:
    # A position beyond its log's end makes the next sync derive that run again, in one commit.
    op.execute(f"UPDATE internal.logs SET position = {2**63 - 1}")
    op.execute("UPDATE internal.imports SET signature = '', settled = NULL, assessment = ''")
    op.execute("DELETE FROM internal.assessments")
