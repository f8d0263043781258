from dataclasses import replace

from tests.support.writing import NAMES, WrittenRun
from tracker.assessment import Placement
from tracker.store import Store
from tracker.store.series import Scope
from tracker.store.series_agreement import Difference, State, agreement, differences, drift

MARKS = {
    State.ABSENT: " ",
    State.RECORDED: "?",
    State.AGREES: ".",
    State.OVERFLOW: "o",
    State.DIFFERS: "X",
}


def opened(data, written, groups=None):
    """`groups` replaces what the detectors hold to be copies, by parameter."""
    store = Store(data)
    store.sync()
    run = store.assessment(written.id)
    if groups:
        rows = [Placement(0, "Net", n, "copy" if g else "shard", "", g) for n, g in groups.items()]
        run = replace(run, placements=tuple(rows))
    return store, run, Scope(written.id, 0)


def picture(store, run, scope):
    return ["".join(MARKS[state] for state in row) for row in agreement(store, run, scope).states]


def test_the_majority_decides_who_differs_and_an_overflow_is_shown(data):
    written = WrittenRun(data, ranks=3).step().step(overflow=True).step(2, drifted=[2]).end()
    view = opened(data, written)
    assert picture(*view) == ["..o..", "..o..", "..oXX"]
    assert differences(*view, 2) == (2, [])
    assert differences(*view, 3) == (3, [Difference("Net", NAMES[1], (2,))])


def test_without_a_majority_every_copy_differs(data):
    written = WrittenRun(data).step().step(drifted=[1]).end()
    assert picture(*opened(data, written)) == ["..X", "..X"]


def test_a_difference_of_one_step_shows_in_a_long_run(data):
    written = WrittenRun(data, ranks=3).step(700).step(drifted=[0]).step(898).end()
    rows = picture(*opened(data, written))
    assert rows == ["." * 70 + "X" + "." * 89, "." * 160, "." * 160]


def test_a_rank_that_is_a_step_ahead_does_not_differ(data):
    written = WrittenRun(data, ranks=3).step(1595)
    written.ranks[0].write("step", written.checksums(1596))
    assert "X" not in "".join(picture(*opened(data, written.end())))


def test_shards_are_not_compared_and_the_copies_among_them_are(data):
    written = WrittenRun(data, ranks=3).step().step(drifted=[1]).end()
    everyone = [[0, 1, 2]]
    drifting_is_a_shard = dict(zip(NAMES, (everyone, [], everyone), strict=True))
    assert picture(*opened(data, written, drifting_is_a_shard)) == ["...", "...", "..."]
    drifting_is_a_copy = dict(zip(NAMES, ([], everyone, []), strict=True))
    assert picture(*opened(data, written, drifting_is_a_copy)) == ["...", "..X", "..."]


def test_a_name_that_is_a_copy_on_one_stage_may_be_a_shard_on_the_other(data):
    written = WrittenRun(data, ranks=4).step(2, drifted=[3]).end()
    stages = [[0, 1], [2, 3]]
    groups = dict(zip(NAMES, (stages, stages[:1], stages), strict=True))
    assert picture(*opened(data, written, groups)) == ["..."] * 4


def test_a_parameters_drift_names_the_steps_and_ranks_at_which_it_differs(data):
    store, run, scope = opened(data, WrittenRun(data, ranks=3).step(2).step(2, drifted=[1]).end())
    [placement] = [p for p in run.placements if p.parameter == NAMES[1]]
    rows = drift(store, run, scope, placement)
    assert rows.loc[rows["differs"], ["rank", "step"]].values.tolist() == [[1, 3], [1, 4]]
