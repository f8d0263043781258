# MOVED
from tracker.importers.source_run import *  # noqa: F403
