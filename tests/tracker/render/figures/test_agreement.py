import numpy as np

from tracker.render.figures.agreement import agreement_figure
from tracker.store.replica_agreement import Agreement, State
from tracker.store.series import Scope


def test_one_rank_in_a_thousand_gets_a_row_of_its_own():
    states = np.full((1024, 4), State.AGREES, np.int8)
    states[700, 2:] = State.DIFFERS
    cells = agreement_figure(
        Agreement(0, 1, states, np.tile(np.arange(4), (1024, 1))), Scope("run", 0)
    ).data[0]
    rows = dict(zip(cells.y, cells.z.max(axis=1), strict=True))
    assert len(rows) < 24
    assert [label for label, state in rows.items() if state == State.DIFFERS] == ["rank 700"]
