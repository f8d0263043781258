# MOVED
from tracker.cli.cleanup import rebuild as command  # noqa: F401
