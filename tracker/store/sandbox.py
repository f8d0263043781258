# MOVED
from tracker.store.query_sandbox import *  # noqa: F403
