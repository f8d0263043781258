# MOVED
from tracker.monitor.run_analysis import *  # noqa: F403
