"""Stands in for a later tracker, whose store has more revisions."""

import shutil

from tracker.store.schema import MIGRATIONS, REVISIONS

_REVISION = """
from alembic import op
revision, down_revision = {name!r}, {before!r}
def upgrade():
    op.execute({statement!r})
"""


def later_tracker(folder, statements):
    """The constants that differ in it, by full name. Each statement is one revision."""
    shutil.copytree(MIGRATIONS, folder, dirs_exist_ok=True)
    revisions = list(REVISIONS)
    for statement in statements:
        name = f"later{len(revisions)}"
        source = _REVISION.format(name=name, before=revisions[-1], statement=statement)
        (folder / "versions" / f"{name}.py").write_text(source)
        revisions.append(name)
    return {
        "tracker.store.schema.REVISIONS": tuple(revisions),
        "tracker.store.schema.MIGRATIONS": folder,
    }
