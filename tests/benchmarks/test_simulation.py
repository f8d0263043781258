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


@pytest.mark.parametrize(
    ("layout", "versions"), [("replicated", 1), ("hybrid", 8), ("sharded", 16)]
)
def test_each_layout_is_healthy_and_has_as_many_versions_as_shards(data, layout, versions):
    run = SimulatedRun(data, ranks=16, parameters=7, layout=layout, keys=12, ago=40)
    run.train(40)
    run.finish()
    store = Store(data)
    store.sync()
    assert store.assessment(run.folder.id).findings == ()
    query = "SELECT count(DISTINCT digest) AS n FROM checksums WHERE step = 9"
    assert store.rows(query) == [{"n": 7 * versions}]
    query = "SELECT count(*) AS n FROM metrics WHERE key LIKE 'group%'"
    assert store.rows(query) == [{"n": 12 * 40}]
    query = "SELECT count(grad_norm) AS n FROM parameter_norms"
    assert store.rows(query) == [{"n": 7 * 40}]
