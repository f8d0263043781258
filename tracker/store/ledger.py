# MOVED
from tracker.store.state import *  # noqa: F403
from tracker.store.schema import REVISIONS  # noqa: F401
