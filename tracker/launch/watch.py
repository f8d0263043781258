# MOVED
from tracker.launch.detection import *  # noqa: F403
