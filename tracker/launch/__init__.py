"""`tracker run`: starts a job, and joins it to the detectors and the store. See `supervisor`."""

from tracker.launch.options import Options  # noqa: F401  # TRANSITION
from tracker.launch.supervisor import supervise  # noqa: F401  # TRANSITION
