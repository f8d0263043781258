import pytest

from tests.support.writing import WrittenRun
from tracker.monitor import Monitor
from tracker.runners.probe import events


def not_checked(run):
    return Monitor(run.folder).poll().coverage.not_checked


def test_a_rank_that_never_steps_while_others_do_is_listed(data, snapshot):
    run = WrittenRun(data)
    run.ranks[1].write(events.StepEvent(**run.checksums(1)))
    assert not_checked(run) == []  # rank 0 may be about to
    run.ranks[1].write(events.StepEvent(**run.checksums(2)))
    assert not_checked(run) == snapshot


@pytest.mark.parametrize(
    "event",
    [
        events.SwitchedOffEvent(instruments=["loss", "batches"]),
        events.CapturedEvent(step=2),
        events.ThinnedEvent(step=2, every=8, what="frozen", reason="frozen"),
        events.ThinnedEvent(
            step=2, every=4, what="measures", reason="time", without_kernel="no compiler"
        ),
        events.StepEvent(step=3, local_sgd=True),
        events.StepEvent(step=3, joins=1),
    ],
    ids=["switched off", "CUDA graph", "frozen", "time budget", "local SGD", "Join"],
)
def test_what_the_probe_leaves_out_is_listed(data, event, snapshot):
    run = WrittenRun(data).step(2)
    run.ranks[0].write(event)
    run.ranks[1].write(events.StepEvent(step=3))
    (gap,) = not_checked(run.end())
    assert gap == snapshot
