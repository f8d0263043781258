# MOVED
from tracker.importers.archives import *  # noqa: F403
