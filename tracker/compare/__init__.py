"""Does a run under one strategy compute what a run under another does?

In order: `recording` reads the logs. `shards`, `layouts` and `parameters` put each run's shards
together, and `alignment` and `matching` pair them with the other run's. `distances`, `tolerances`
and `outputs` give the `measurements`, which `verdict` weighs. `causes` and `inconclusive` put the
result into words. Throughout, `ours` is the reference's and `theirs` the candidate's.
"""

from tracker.compare.comparison import compare_runs
from tracker.compare.result import Comparison, Quantity, Verdict
from tracker.compare.sources import compare_named

__all__ = ["Comparison", "Quantity", "Verdict", "compare_named", "compare_runs"]
