# MOVED
from tracker.launch.background import *  # noqa: F403
