"""Work and memory that must not grow with the ranks times the parameters."""

import json

import pytest

from benchmarks.simulation import SimulatedRun
from tracker.analysis.assessment import Assessment
from tracker.analysis.steps import Table
from tracker.analysis.topology.inference import merged
from tracker.monitor import Monitor
from tracker.store import Store


def trained(data, layout, ranks=32):
    run = SimulatedRun(data, ranks, parameters=7, layout=layout, ago=20)
    run.train(20)
    return run


@pytest.mark.parametrize(("layout", "most"), [("sharded", 2), ("hybrid", 9), ("replicated", 1)])
def test_few_healthy_ranks_get_parameters_of_their_own(data, monkeypatch, layout, most):
    at, built = Table.at, set()
    monkeypatch.setattr(Table, "at", lambda table, own: built.add(table) or at(table, own))
    assert Monitor(trained(data, layout).folder).poll().findings == ()
    assert len(built) <= most


def test_the_analysis_keeps_no_sketch(data):
    run = SimulatedRun(data, ranks=2, parameters=7, ago=3)
    run.train(3)
    monitor = Monitor(run.folder)
    monitor.poll()
    last = monitor.analysis.latest.attempt.ranks[0].last_step.event
    assert (last.step, last.weight_sketches, last.state_sketches) == (3, None, None)


def test_shards_are_stored_with_one_table_and_each_its_offset(data):
    trained(data, "sharded").finish()
    store = Store(data)
    store.sync()
    assert store.rows("SELECT count(*) AS n FROM internal.all_parameters") == [{"n": 7}]
    query = (
        "SELECT shard_offset FROM parameters WHERE parameter = 'layers.0.up.weight' ORDER BY rank"
    )
    assert store.rows(query) == [{"shard_offset": [512 * rank, 0]} for rank in range(32)]


def test_an_assessment_lists_equal_ranks_once_and_reads_the_older_form(data):
    run = Monitor(trained(data, "hybrid").folder).poll()
    stored = json.loads(json.dumps(run.to_json()))
    assert len(stored["rank_lists"]) == 8 + 1
    assert Assessment.from_json(stored) == run
    del stored["rank_lists"]
    stored |= {key: list(map(vars, getattr(run, key))) for key in ("placements", "wholes")}
    assert Assessment.from_json(stored) == run


def test_an_idle_poll_reuses_what_only_events_change(data):
    run = trained(data, "sharded", ranks=4)
    monitor = Monitor(run.folder)
    assert monitor.poll().members is monitor.poll().members
    run.step()
    assert [member.steps for member in monitor.poll().members] == [21] * 4


def test_groups_that_a_later_one_links_become_one():
    groups = [(0, 1), (4, 5, 6), (8, 9), (2, 3), (1, 2, 4), (7,)]
    assert merged(groups) == [(0, 1, 2, 3, 4, 5, 6), (7,), (8, 9)]
