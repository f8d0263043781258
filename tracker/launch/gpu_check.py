# MOVED
from tracker.launch.doctor import *  # noqa: F403
