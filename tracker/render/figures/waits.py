# MOVED
from tracker.render.figures.hang import *  # noqa: F403
