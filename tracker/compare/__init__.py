"""Does a run under one strategy compute what a run under another does?

`recording` reads the logs; `pieces`, `layouts`, `fitting` and `matching` put shards together and
pair the parameters; `tracks` and `limits` give distances and tolerances; `verdict` weighs them,
and `causes` puts a divergence into words.
"""

from tracker.compare.comparing import assert_equivalent, compare_runs
from tracker.compare.result import Comparison, Quantity, Verdict

__all__ = ["Comparison", "Quantity", "Verdict", "assert_equivalent", "compare_runs"]
