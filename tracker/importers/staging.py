# MOVED
from tracker.importers.transaction import *  # noqa: F403
