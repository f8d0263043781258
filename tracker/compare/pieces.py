# MOVED
from tracker.compare.sketch import *  # noqa: F403
