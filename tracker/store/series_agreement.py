# MOVED
from tracker.store.replica_agreement import *  # noqa: F403
