import pytest

from tests.support.writing import NAMES, WrittenRun
from tracker.render.figures.drift import drift_figures, furthest
from tracker.runners.probe.events import StepEvent
from tracker.store import Store
from tracker.store.replica_agreement import State, agreement, step_agreement
from tracker.store.series import Scope

MARKS = {
    State.ABSENT: " ",
    State.RECORDED: "?",
    State.AGREES: ".",
    State.NOTED: "~",
    State.OVERFLOW: "o",
    State.DIFFERS: "X",
}


def opened(data, written, attempt=0):
    store = Store(data)
    store.sync()
    return store, store.assessment(written.id), Scope(written.id, attempt)


def picture(store, run, scope):
    return ["".join(MARKS[state] for state in row) for row in agreement(store, run, scope).states]


def differing(view, step):
    return [(one.parameters, one.ranks) for _, one in step_agreement(*view, step).differing]


def test_the_majority_decides_who_differs_and_an_overflow_is_shown(data):
    written = WrittenRun(data, ranks=3).step().step(overflow=True).step(2, drifted=[2]).end()
    view = opened(data, written)
    assert picture(*view) == ["..o..", "..o..", "..oXX"]
    assert differing(view, 2) == []
    assert differing(view, 3) == [([NAMES[1]], [2])]
    assert step_agreement(*view, 5) is None


def test_without_a_majority_every_copy_differs(data):
    written = WrittenRun(data).step().step(drifted=[1]).end()
    assert picture(*opened(data, written)) == ["..X", "..X"]


def test_of_two_replicas_the_one_that_the_finding_blames_differs(data):
    written = WrittenRun(data).step().step(drifted=[1], each={1: {"restored": True}}).end()
    assert picture(*opened(data, written)) == ["...", "..X"]


def test_a_difference_of_one_step_shows_in_a_long_run_and_its_cell_opens_that_step(data):
    written = WrittenRun(data, ranks=3).step(703).step(drifted=[0]).step(895).end()
    view = opened(data, written)
    assert picture(*view) == ["." * 70 + "X" + "." * 89, "." * 160, "." * 160]
    assert agreement(*view).steps[0, 69:72].tolist() == [690, 704, 710]


def test_a_drift_that_mends_and_returns_is_drawn_so(data):
    written = WrittenRun(data, ranks=3).step().step(2, drifted=[1]).step(2).step(drifted=[1])
    assert picture(*opened(data, written.end()))[1] == "..XX..X"


def test_a_step_that_one_rank_took_alone_was_not_compared(data):
    written = WrittenRun(data, ranks=3).step(2)
    written.ranks[0].write(StepEvent(**written.checksums(3)))
    assert picture(*opened(data, written.end())) == ["...?", "... ", "... "]


def test_steps_that_went_unmeasured_were_not_compared(data):
    written = WrittenRun(data).step()
    for step in range(2, 8):
        for log in written.ranks:
            log.write(
                StepEvent(**written.checksums(step)) if step % 3 == 0 else StepEvent(step=step)
            )
    view = opened(data, written.end())
    assert picture(*view) == ["..?.??.?"] * 2
    assert [step_agreement(*view, step).is_compared for step in (5, 6)] == [False, True]


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ({"local_sgd": True}, "...??"),
        ({"each": {1: {"joins": 1}}}, "...??"),
        ({"unsettled": "the update is delayed"}, "...??"),
    ],
)
def test_an_intended_drift_is_not_drawn_as_a_fault(data, fields, row):
    written = WrittenRun(data, ranks=3).step(2).step(2, drifted=[1], **fields).end()
    store, run, scope = view = opened(data, written)
    assert (run.findings, picture(*view), differing(view, 4)) == ((), [row] * 3, [])
    assert list(drift_figures(store, run, scope, run.placements[1])) == ["Norm"]


def test_a_drift_that_is_only_a_note_is_not_drawn_as_a_fault(data):
    written = WrittenRun(data, ranks=3).step()
    with open(written.ranks[1].path, "a") as log:
        log.write("damage\n")
    written.steps += 1
    store, run, scope = view = opened(data, written.step(2, drifted=[1]).end())
    assert [finding.severity for finding in run.findings] == ["info"]
    assert picture(*view)[1] == ".. ~~"
    assert list(drift_figures(store, run, scope, run.placements[1])) == ["Norm"]


def test_what_is_silenced_is_neither_a_fault_nor_an_agreement(data):
    written = WrittenRun(data, settings={"silence": ["replica_desync"]})
    assert picture(*opened(data, written.step().step(drifted=[1]).end())) == ["???"] * 2


def test_a_resumed_attempt_is_drawn_at_the_jobs_steps(data):
    written = WrittenRun(data, ranks=3).step(50).start(3, resumed_at=40)
    view = opened(data, written.step(2).step(2, drifted=[1]).end(), attempt=1)
    assert (agreement(*view).first, picture(*view)[1]) == (40, "...XX")
    assert (differing(view, 42), differing(view, 43)) == ([], [([NAMES[1]], [1])])
    store, run, scope = view
    figures = drift_figures(store, run, scope, furthest(run, run.findings[0]))
    assert [list(figure.data[0].x) for figure in figures.values()] == [[40, 41, 42, 43, 44]] * 2
