import math

from tracker.compare.measurements import same_setting


def test_a_learning_rate_that_is_nan_in_both_runs_is_no_difference():
    assert same_setting(math.nan, float("nan"))
    assert not same_setting(math.nan, 0.1)
    assert not same_setting(0.1, math.nan)
