# MOVED
from .process_tree import *  # noqa: F403
