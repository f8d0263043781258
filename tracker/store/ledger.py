# MOVED
from tracker.store.schema import REVISIONS  # noqa: F401
from tracker.store.state import *  # noqa: F403
