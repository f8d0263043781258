"""Past a limit a script gets one warning, and all else that it logs is kept."""

import pytest

from tests.support.fuzzing import MEMORY_BYTES
from tests.support.scripts import warnings
from tracker.monitor import Monitor
from tracker.runners.probe.events import FORMAT, MediaEvent, ProcessEvent, WarningEvent
from tracker.runners.probe.log import Log

CAPPED = f"""
import resource, tracker
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))

def nested(levels, *names):
    value = 1.0
    for _ in range(levels):
        value = dict.fromkeys(names, value)
    return value
"""


def test_keys_past_the_limits_are_left_out_and_the_known_ones_go_on(scripts, snapshot):
    done = scripts.python(
        CAPPED,
        """
        tracker.log({"k" * 1001: 1.0, "j" * 1001: "text"})
        tracker.log({f"k{n}": 1.0 for n in range(100_001)})
        tracker.log({"new": 1.0, "newer": "text", "k0": 2.0})
        """,
    )
    assert warnings(done) == snapshot
    (_, full), (_, last) = scripts.run.metrics
    assert (len(full), last, scripts.run.events(MediaEvent)) == (100_000, {"k0": 2.0}, [])
    gaps = Monitor(scripts.run.folder).poll().coverage.not_checked
    assert scripts.run.events(WarningEvent)[-1].message in gaps


def test_values_that_are_too_deep_cost_only_themselves(scripts, snapshot):
    done = scripts.python(
        CAPPED,
        """
        circle = ["text"]
        circle += [circle, circle]
        run = tracker.init(config={"deep": nested(5000, "a"), "lr": 1})
        run.summary["deep"] = nested(5000, "a")
        for _ in range(2):
            tracker.log({"deep": nested(32, "a"), "fits": nested(31, "a"), "circle": circle})
        """,
    )
    run = scripts.run
    assert run.metrics == [(step, {"fits" + ".a" * 31: 1.0}) for step in range(2)]
    assert [event.key for event in run.events(MediaEvent)] == ["circle.0"] * 2
    assert run.description.config["lr"] == 1
    assert warnings(done) == snapshot  # config, dict and list


@pytest.mark.heavy
def test_a_few_objects_that_stand_for_billions_of_values_do_not_hold_up_the_job(scripts):
    done = scripts.python(
        CAPPED,
        """
        tracker.init(config={"wide": nested(30, *"abcdefgh"), "lr": 1})
        tracker.log({"loss": 1.0, "deep": nested(40, "a", "b")})
        tracker.log({"loss": 0.5, "wide": nested(30, "a", "b")})
        """,
    )
    assert [values["loss"] for _, values in scripts.run.metrics] == [1.0, 0.5]
    assert scripts.run.description.config["lr"] == 1
    assert len(warnings(done)) == 3


def test_a_run_of_a_newer_tracker_is_not_resumed_and_the_job_goes_on(scripts, data):
    folder = data.new_run("newer")
    Log(folder.path, ProcessEvent(role="rank", format=FORMAT + 1)).close()
    before = folder.logs()
    done = scripts.python("import tracker; tracker.init(id='newer', resume='allow').log({'a': 1})")
    assert warnings(done)[0].endswith("Upgrade tracker. The job goes on unrecorded.")
    assert folder.logs() == before
