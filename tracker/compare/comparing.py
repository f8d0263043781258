# MOVED
from tracker.compare.comparison import *  # noqa: F403
