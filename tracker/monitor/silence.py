# MOVED
from tracker.analysis.silence import *  # noqa: F403
