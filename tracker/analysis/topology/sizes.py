# MOVED
from tracker.analysis.topology.replicas import *  # noqa: F403
