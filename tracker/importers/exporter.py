# MOVED
from tracker.exporters.views import *  # noqa: F403
