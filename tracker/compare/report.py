# MOVED
from tracker.render.comparison import *  # noqa: F403
