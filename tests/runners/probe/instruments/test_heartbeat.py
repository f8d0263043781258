import subprocess
import sys
import time
from itertools import cycle, islice
from types import SimpleNamespace

import pytest

from tests.support.ranks import script
from tracker.runners.probe.instruments.heartbeat import Activity

POLLING = [[("train.py", 7, "main")], [("train.py", 8, "main")]]


def still_after(stacks, batches=lambda look: 0, cpu=0.0):
    activity = Activity()
    activity.cpu = cpu
    for look, stack in enumerate(islice(cycle(stacks), 20)):
        activity.sample(stack, batches(look), 1.0)
    return activity.still


def test_a_loop_that_sleeps_and_polls_gets_nowhere():
    assert still_after(POLLING) == 18


def test_one_busy_line_gets_nowhere():
    assert still_after(POLLING[:1], cpu=1.0) == 20


def test_a_loop_that_computes_or_draws_batches_is_working():
    assert still_after(POLLING, cpu=1.0) == 0
    assert still_after(POLLING[:1], batches=lambda look: look) == 0


def test_a_loop_that_calls_a_module_between_sleeps_is_working():
    from torch.nn.modules import linear

    assert still_after([POLLING[0], [(linear.__file__, 1, "forward"), *POLLING[1]]]) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_work_of_a_child_process_is_the_ranks_own(monkeypatch):
    clock = SimpleNamespace(**vars(time) | {"monotonic": iter(range(100)).__next__})
    monkeypatch.setattr("tracker.runners.probe.instruments.heartbeat.time", clock)
    monkeypatch.setattr(
        "tracker.runners.probe.instruments.heartbeat.BUSY_BYTES_PER_S", float("inf")
    )
    activity = Activity()
    activity.still = 50.0
    work = "import time\nwhile time.process_time() < 0.2: pass"
    subprocess.run([sys.executable, "-c", work], check=True)
    activity.measure()
    assert activity.still == 0


@pytest.mark.parametrize("off", ["calls,phases", "groups,collectives"])
def test_a_stall_is_logged_whichever_other_instruments_are_off(record, tmp_path, off):
    path = script(tmp_path, """train(model)\nwait_until_logged('"type":"stall"', size)""")
    recorded = record(path, ranks=2, env={"TRACKER_OFF": off})
    assert recorded.events("stall")[-1].stack
    assert recorded.events("instrument_failed") == [] and len(recorded.events("exit")) == 1
