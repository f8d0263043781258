"""Figures for each parameter and phase, logged tables and files, and a run's code."""

from alembic import op  # noqa: F401

from tracker.migrations.rederive import derive_again

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # more
    derive_again()
