# MOVED
from .device.readback import *  # noqa: F403
