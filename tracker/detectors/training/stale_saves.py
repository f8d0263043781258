# MOVED
from tracker.detectors.stale_checkpoint.saves import *  # noqa: F403
