# MOVED
from tracker.detectors.crash.detector import *  # noqa: F403
