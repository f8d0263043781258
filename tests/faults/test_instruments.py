"""An exception anywhere in any instrument changes nothing of the job."""

import inspect
import json
import random
import re
from pathlib import Path

import pytest

from tests.support.ranks import never
from tests.support.waiting import Scene
from tracker.logs.folder import DataFolder
from tracker.runners.probe.core import Instrument
from tracker.runners.probe.events import InstrumentFailedEvent
from tracker.runners.probe.startup import INSTRUMENTS

JOB = Path(__file__).parent / "jobs" / "broken.py"
HOOKS = [name for name, one in vars(Instrument).items() if inspect.isfunction(one)]
BRIEF = ("__init__", "on_gradients")
# These stand between the job and the guard, and do nothing but call one or the other.
PLUMBING = {"Exits._guarded"}


def methods(kind):
    found = (name for name in dir(kind) if inspect.isfunction(inspect.getattr_static(kind, name)))
    return sorted({f"{kind.__name__}.{name}" for name in found} - PLUMBING)


class BrokenJobs:
    def __init__(self, launcher, folders):
        self._launcher, self._folders = launcher, folders
        self.bare = self._run()
        assert self.bare.codes == [0, 7]
        whole = self.unharmed({key: 0 for kind in INSTRUMENTS for key in methods(kind)})
        self.calls = json.loads((whole.folder.path / "calls.json").read_text())

    def _run(self, *arguments):
        data = DataFolder(self._folders.mktemp("broken") / "data")
        return self._launcher.record(data, JOB, *arguments, ranks=2, probe=False, until=never)

    def unharmed(self, failing):
        recorded = self._run(json.dumps(failing))
        assert recorded.codes == self.bare.codes, (failing, recorded.outputs)
        for output, bare in zip(recorded.outputs, self.bare.outputs, strict=True):
            assert re.sub(r"tracker: the .*\n", "", output) == bare, (failing, output)
            rank, _, child = output.partition("job: step 2")  # a forked child warns for itself
            failed = re.findall(r"the (\w+) instrument", rank + child.partition("job: forked\n")[2])
            assert len(failed) == len(set(failed)), (failing, output)
        # Rank 1's exit code is a crash; nothing else is wrong.
        assert {alarm.kind for alarm in recorded.alarms} <= {"crash"}, (failing, recorded.alarms)
        return recorded

    def assert_reported(self, failing):
        recorded = self.unharmed(failing)
        calls = json.loads((recorded.folder.path / "calls.json").read_text())
        # Some methods are called only in a slow step.
        if any(calls.get(key, 0) >= first for key, first in failing.items()):
            assert "sabotaged" in recorded.outputs[0], failing
            assert "sabotaged" in " ".join(recorded.assessment.coverage.not_checked), failing

    def at_random(self, keys, seed):
        chance = random.Random(seed)
        return {key: chance.randint(1, min(self.calls.get(key, 1), 5)) for key in keys}


@pytest.fixture(scope="module")
def jobs(launcher, tmp_path_factory):
    return BrokenJobs(launcher, tmp_path_factory)


@pytest.mark.parametrize(
    "hook", [pytest.param(hook, marks=() if hook in BRIEF else pytest.mark.heavy) for hook in HOOKS]
)
def test_a_hook_fails_in_all_instruments_at_once(jobs, hook):
    jobs.assert_reported({f"{kind.__name__}.{hook}": 1 for kind in INSTRUMENTS})


def test_methods_drawn_at_random_fail_at_a_random_call(jobs):
    own = [key for kind in INSTRUMENTS for key in methods(kind) if key.split(".")[1] not in HOOKS]
    jobs.assert_reported(jobs.at_random(random.Random(0).sample(own, 16), 0))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", INSTRUMENTS, ids=lambda kind: kind.__name__)
def test_each_method_of_an_instruments_own_fails_alone(jobs, kind):
    for key in sorted(jobs.calls.keys() & methods(kind)):
        name = key.split(".")[1]
        if getattr(kind, name) is not getattr(Instrument, name, None):
            jobs.assert_reported(jobs.at_random([key], key))


@pytest.mark.parametrize(("instrument", "hangs"), [("steps", 0), ("heartbeat", 0), ("loss", 1)])
def test_a_rank_whose_progress_can_no_longer_be_seen_has_not_hung(instrument, hangs):
    scene = Scene(1, hang_timeout=10)
    scene.tell(0, InstrumentFailedEvent(instrument=instrument, reason="KeyError: 3"))
    scene.pause(0, works=True, cpu=1.0)
    assert len(scene.after(30)) == hangs
