# MOVED
from . import imports  # noqa: F401
from .startup import *  # noqa: F403
