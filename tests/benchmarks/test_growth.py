from benchmarks.growth import uses
from tracker.store.example_queries import EXAMPLES


def test_every_command_is_accounted_for_and_the_docs_queries_are_found():
    by_text = {use.text: use for use in uses()}
    assert by_text.keys() >= set(EXAMPLES.values())
    assert not by_text["SELECT job_step, rank, loss FROM steps ORDER BY ALL"].concerns_one_run
    assert by_text["show drifted"].concerns_one_run
