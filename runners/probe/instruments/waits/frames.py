# MOVED
from ...stacks import *  # noqa: F403
