# MOVED
from tracker.exporters.archive import *  # noqa: F403
