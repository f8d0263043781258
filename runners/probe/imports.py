# MOVED
from .hooks.imports import *  # noqa: F403
