# MOVED
from tracker.store.user_query import *  # noqa: F403
