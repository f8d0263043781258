import math

import pytest

from tests.support.writing import WrittenRun
from tracker.monitor import Monitor
from tracker.runners.probe.events import GroupEvent


@pytest.mark.parametrize(("other", "ranks"), [(math.nan, []), (1024.0, [(2,)])])
def test_a_loss_scale_that_is_nan_on_every_rank_does_not_differ(data, other, ranks):
    run = WrittenRun(data, ranks=3).step(2, overflow=False, scale=1024.0)
    for log in run.ranks:
        log.write(GroupEvent(name="0", ranks=[0, 1, 2]))
    each = {rank: {"scale": math.nan} for rank in (0, 1)} | {2: {"scale": other}}
    found = Monitor(run.step(overflow=False, each=each).end().folder).poll().findings
    assert [one.ranks for one in found if one.kind == "overflow_disagreement"] == ranks
