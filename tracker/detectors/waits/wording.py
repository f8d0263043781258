# TRANSITION
from tracker.analysis.rank_status import group_ranks as grouped  # noqa: F401
