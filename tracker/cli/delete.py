# MOVED
from tracker.cli.cleanup import delete as command  # noqa: F401
