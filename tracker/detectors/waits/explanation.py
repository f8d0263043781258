# TRANSITION
from tracker.analysis.rank_status import Stack
from tracker.runners.probe.events import Frame


def stack_lines(ranks, frames):
    return Stack(ranks, [Frame(**frame) for frame in frames]).lines()
