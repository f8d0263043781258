# MOVED
from tracker.analysis.findings import *  # noqa: F403
