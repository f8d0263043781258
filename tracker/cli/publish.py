# MOVED
from tracker.cli.history import publish as command  # noqa: F401
