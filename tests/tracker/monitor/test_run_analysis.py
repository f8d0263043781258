import pytest

from tests.support.waiting import Scene
from tracker.runners.probe.events import EndedEvent


@pytest.mark.parametrize("code", [0, 1])
def test_workers_started_anew_only_to_test_do_not_hide_the_training(code):
    scene = Scene(2)
    scene.start("tester", "rank", pid=200, rank=0, world_size=1, attempt=1)
    scene.tell("supervisor", EndedEvent(code=code))

    assessment = scene.analysis.assess(scene.now)
    assert (assessment.attempts, assessment.steps) == (2, 3)
