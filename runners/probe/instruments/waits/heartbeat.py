# MOVED
from ..heartbeat import *  # noqa: F403
