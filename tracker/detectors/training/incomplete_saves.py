# MOVED
from tracker.detectors.incomplete_checkpoint import *  # noqa: F403
