# MOVED
from .device.cuda import *  # noqa: F403
