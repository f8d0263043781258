# MOVED
from tracker.monitor.attempt_analysis import *  # noqa: F403
