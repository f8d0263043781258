# MOVED
from tracker.cli.cleanup import prune as command  # noqa: F401
