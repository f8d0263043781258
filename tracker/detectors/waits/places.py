# TRANSITION
from dataclasses import replace

from tracker.analysis.rank_status import RankStatus, rank_statuses

Place = RankStatus


def places(*args):
    return [replace(one, stack=[f.as_dict() for f in one.stack]) for one in rank_statuses(*args)]
