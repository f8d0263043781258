"""The public views. They hold no data, so a change to them needs no migration."""

from tracker.store.ledger import digest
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
