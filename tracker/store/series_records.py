# MOVED
from tracker.store.script_output import *  # noqa: F403
