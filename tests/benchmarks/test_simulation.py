import pytest

from benchmarks.simulation import Drift, SimulatedRun
from tracker.monitor import Monitor
from tracker.store import Store


def test_a_healthy_simulated_run_is_stored_in_full_with_no_finding(data):
    run = SimulatedRun(data, ranks=9, parameters=7, ago=25)
    run.train(25)
    run.finish()
    store = Store(data)
    store.sync()
    assert store.assessment(run.folder.id).findings == ()
    assert store.rows("SELECT count(*) AS n FROM checksums") == [{"n": 9 * 7 * 26}]


@pytest.mark.parametrize("stride", [1, 16])
def test_a_drift_is_found_at_its_step_however_much_detail_is_thinned(data, stride):
    run = SimulatedRun(data, ranks=9, parameters=7, ago=40, drift=Drift(rank=5, step=21))
    for step in range(1, 41):
        run.step(detailed=step <= 8 or step % stride == 0)
    run.finish()
    [found] = Monitor(run.folder).poll().findings
    assert (found.kind, found.step, found.ranks) == ("replica_desync", 21, (5,))
    assert found.parameters == ("layers.1.norm.weight",)
