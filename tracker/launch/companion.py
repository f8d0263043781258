# MOVED
from tracker.launch.watcher import *  # noqa: F403
