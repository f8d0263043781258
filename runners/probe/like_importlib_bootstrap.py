# MOVED
from .hooks.like_importlib_bootstrap import *  # noqa: F403
