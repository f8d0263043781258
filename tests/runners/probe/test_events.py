"""The declarations of the events hold writers and readers to the same fields."""

import json
import math
import re
import subprocess
import sys
from array import array

import pytest

from tests.support.command_line import ROOT
from tracker.logs.decoder import decode
from tracker.logs.metric_values import MetricValues
from tracker.runners.probe import events
from tracker.runners.probe.log import PACKED_FROM, LoggedEvent, encode, line_of, pack

MISTAKES = """\
from tracker.runners.probe.events import Event, StepEvent

StepEvent(step=1, loss=0.5)
StepEvent(step=1, los=0.5)  # wrong
StepEvent(step=1, loss="low")  # wrong
StepEvent(loss=0.5)  # wrong


def see(event: Event) -> None:
    event.loss  # wrong
    if isinstance(event, StepEvent):
        event.grad_norm = event.loss
        event.gradnorm = 1.0  # wrong
        event.los  # wrong
        event["loss"]  # wrong
"""


def test_mypy_refuses_a_misspelt_field_on_either_side(tmp_path):
    options = ["--config-file=", f"--cache-dir={tmp_path}", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "-c", MISTAKES]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(MISTAKES.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"<string>:(\d+): error", said))) == wrong, said


def fields_on_disk(event):
    fields = json.loads(encode(event))
    return {key: value for key, value in fields.items() if key not in ("crc", "type", "time")}


def test_fields_without_a_value_are_left_out_and_false_is_a_value_where_none_is_the_default():
    step = events.StepEvent(step=0, loss=None, cleared=False, overflow=False, carried=())
    assert fields_on_disk(step) == {"step": 0, "overflow": False}


def test_an_update_tells_a_text_that_is_removed_from_one_that_is_left():
    update = events.UpdateEvent(time=1.0, notes=None)
    assert fields_on_disk(update) == {"notes": None}
    read = decode(encode(update).rstrip())
    assert (read.notes, read.project) == (None, events.UNSET)


def test_null_is_read_as_a_field_that_is_left_out():
    row = {"model": "Net", "name": "bias", "shape": [2], "dtype": "float32", "flat": None}
    read = decode(line_of({"type": "parameters", "time": 1, "rows": [row], "gpus": None}).rstrip())
    assert (read.rows[0].flat, read.gpus) == (False, ())


def test_records_inside_an_event_come_back_as_records():
    saved = events.SavedEvent(
        time=1.0,
        path="caf\udce9.pt",  # as Python spells a file name that is not UTF-8
        step=3,
        tensors=[events.SavedTensor("head.weight", [2, 4], "float32", "00ff")],
        optimizers=[events.SavedOptimizer(states=2, lr=0.1)],
    )
    read = decode(encode(saved).rstrip())
    assert (read, read.tensors[0].digest, read.optimizers[0].lr) == (saved, "00ff", 0.1)


@pytest.mark.parametrize("value", [0.1, -0.0, 1e300, 7, math.nan, -math.inf])
def test_a_logged_value_is_written_as_any_other_event_would_be(value):
    fields = {"step": 3, "train_step": 2, "source": "tracker", "values": {'5% "é"': value}}
    assert encode(LoggedEvent(**fields), 1.5) == encode(events.MetricsEvent(**fields), 1.5)


def test_a_step_with_long_arrays_comes_back_equal():
    digests, norms = pack(array("Q", range(2**60, 2**60 + 500))), pack(array("f", range(500)))
    step = events.StepEvent(time=1.5, step=3, digests=digests, loss=math.inf, norms=norms)
    line = encode(step)
    assert decode(line.rstrip()) == step and line.count(b"\n") == 1
    assert json.loads(line)["norms"] == norms


def test_a_call_with_many_keys_is_packed_and_comes_back_equal():
    values = {f"{n}%": n / 7 for n in range(PACKED_FROM)} | {"bad": math.inf}
    line = encode(LoggedEvent(step=3, train_step=2, source="tracker", values=values), 1.5)
    read = decode(line.rstrip())
    assert (read.TYPE, read.train_step, read.source) == ("packed_metrics", 2, "tracker")
    [row] = MetricValues.unpack(read).events()
    assert row == events.MetricsEvent(time=1.5, step=3, values=values)
