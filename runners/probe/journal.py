# MOVED
from .process_log import *  # noqa: F403
