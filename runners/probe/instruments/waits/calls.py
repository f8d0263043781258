# MOVED
from ..collectives.calls import *  # noqa: F403
