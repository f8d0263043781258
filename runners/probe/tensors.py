# MOVED
from .device.tensors import *  # noqa: F403
