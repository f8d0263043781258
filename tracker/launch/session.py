# MOVED
from tracker.launch.supervisor import *  # noqa: F403
