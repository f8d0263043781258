# MOVED
from tracker.detectors.hang.detector import *  # noqa: F403
