"""The public views. They hold no data, so a change to them needs no migration."""

import re

from tracker.store.ledger import digest
from tracker.store.view import View
from tracker.store.views import concluded, logged, training

VIEWS = (
    concluded.RUNS,
    concluded.RANKS,
    training.STEPS,
    training.CHECKSUMS,
    training.MODEL_CHECKSUMS,
    training.PARAMETERS,
    training.COLLECTIVES,
    concluded.FINDINGS,
    concluded.LAYOUT,
    concluded.COVERAGE,
    logged.METRICS,
    logged.MEDIA,
    logged.CONSOLE,
    logged.SYSTEM,
    logged.CHECKPOINTS,
    logged.EVENTS,
)
DEFINITIONS = "".join(view.definition() for view in VIEWS)
DIGEST = digest(DEFINITIONS.encode())


def needed_by(query: str) -> tuple[View, ...]:
    """Those that a query may read, for where defining a view costs a look at each of its files."""
    words = set(re.findall(r"\w+", query.lower()))
    if words & {"show", "information_schema", "duckdb_views", "duckdb_columns"}:
        return VIEWS
    return tuple(view for view in VIEWS if view.name in words)
