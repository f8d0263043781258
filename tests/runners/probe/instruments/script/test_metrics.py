import math

import pytest

from tests.support.ranks import never
from tracker.runners.probe.instruments.script.metrics import ON_DEVICE, Deduplicator


def kept(*calls, key="loss"):
    """The positions of the calls, each a source, step and value, that are written."""
    echoes = Deduplicator()
    new = [echoes.is_new(key, value, step, source) for source, step, value in calls]
    return [position for position, is_new in enumerate(new) if is_new]


@pytest.mark.parametrize("value", [0.5, math.nan])
def test_a_value_that_goes_on_to_two_boards_is_written_once_at_each_step(value):
    calls = [
        (source, step, value)
        for own, wandbs in ((10, 0), (20, 1))
        for source, step in (("lightning", own), ("tensorboard", own), ("wandb", wandbs))
    ]
    assert kept(*calls) == [0, 3]


def test_another_value_under_the_same_key_is_kept():
    assert kept(("accelerate", 1, 0.5), ("tensorboard", 1, 0.25)) == [0, 1]


def test_a_constant_is_not_lost_because_another_source_once_logged_it():
    assert kept(("wandb", 0, 0.1), ("ray", 1, 0.1), ("ray", 2, 0.1), ("ray", 3, 0.1)) == [0, 2, 3]


def test_a_value_still_on_a_device_is_known_again_once_a_logger_has_read_it():
    calls = [("lightning", 1, ON_DEVICE), ("tensorboard", 1, 0.5), ("lightning", 2, ON_DEVICE)]
    assert kept(*calls) == [0, 2]


REPEATING = """
import tracker

tracker.init()
for value in (0.5, 0.25, float("nan"), 7, "text", 1.5):
    tracker.log({"loss": value, "x" * 5000: 1.0})
    tracker.log({"loss": value, 3: 1.0})
    tracker.log({"loss": value})
"""


def test_keys_that_come_again_are_written_as_at_first_whatever_their_values(scripts, record):
    recorded = record(scripts.write(REPEATING), until=never)

    logged = [event.values for event in recorded.events("metrics")]
    losses = [str(values["loss"]) for values in logged if "loss" in values]
    assert losses == [text for text in ("0.5", "0.25", "nan", "7", "1.5") for _ in range(3)]
    assert [values["3"] for values in logged if "3" in values] == [1.0] * 6
    assert {key for values in logged for key in values} == {"loss", "3"}
