# MOVED
from tracker.detectors.stale_checkpoint.resumes import *  # noqa: F403
