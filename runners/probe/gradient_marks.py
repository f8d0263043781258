# MOVED
from .checksums.gradient_marks import *  # noqa: F403
