# TRANSITION
import sys

from tracker.analysis import rank_state

sys.modules[__name__] = rank_state
