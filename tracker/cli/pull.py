# MOVED
from tracker.cli.history import pull as command  # noqa: F401
