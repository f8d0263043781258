# MOVED
from .weights import *  # noqa: F403
