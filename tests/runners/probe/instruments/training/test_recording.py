"""The probe changes nothing, and records what the script itself computes."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch

from tracker.logs.arrays import unpack

VARIANTS = Path(__file__).with_name("jobs") / "variants.py"
NAMES = ["0.weight", "0.bias", "3.weight", "3.bias"]
STYLES = [
    ("plain", 0),
    ("ddp", 2),
    ("fsdp", 2),
    ("scaled", 0),
    ("scaled_and_fused", 0),
    ("two_optimizers", 0),
    ("compiled", 0),
    ("bfloat16", 0),
    ("float16", 0),
    ("float64", 0),
]


def told(output):
    return json.loads(output.partition("told ")[2].splitlines()[0])


def assert_recorded(steps, computed):
    assert [step.step for step in steps] == [1, 2, 3, 4]
    assert [step.loss for step in steps] == pytest.approx(computed["losses"], rel=1e-6)
    norms = [step.grad_norm for step in steps]
    assert norms == pytest.approx(computed["grad_norms"], rel=1e-5)
    assert list(unpack(steps[-1].norms, "<f4")) == pytest.approx(computed["norms"], rel=1e-5)


@pytest.mark.parametrize(("style", "ranks"), STYLES)
def test_the_job_is_unchanged_and_its_own_figures_are_recorded(record, snapshot, style, ranks):
    bare = record(VARIANTS, style, ranks=ranks, probe=False)
    recorded = record(VARIANTS, style, ranks=ranks)
    assert list(map(told, recorded.outputs)) == list(map(told, bare.outputs))
    gaps = recorded.assessment.coverage.not_checked
    assert gaps == (snapshot if style == "fsdp" else [])
    for rank, output in enumerate(recorded.outputs):
        assert_recorded(recorded.events("step", rank), told(output))
        (table,) = recorded.events("parameters", rank)
        assert [row.name for row in table.rows] == NAMES


@pytest.mark.parametrize("style", ["scaled", "scaled_and_fused"])
def test_a_skipped_step_counts_and_leaves_the_checksums_as_they_were(record, style):
    steps = record(VARIANTS, style).events("step")
    assert [(step.overflow, step.scale) for step in steps] == [
        (False, 256),
        (True, 256),
        (False, 128),
        (False, 128),
    ]
    assert steps[0].digests == steps[1].digests != steps[2].digests
    assert math.isinf(steps[1].grad_norm)


def test_the_probe_keeps_no_tensor_alive_and_leaves_nothing_on_the_model(record):
    bare, recorded = (record(VARIANTS, "copied_and_freed", probe=probe) for probe in (False, True))
    assert told(recorded.outputs[0]) == told(bare.outputs[0])
    assert told(recorded.outputs[0])["freed"]


def test_a_failing_instrument_warns_once_and_the_rest_go_on(record, tmp_path, snapshot):
    script = tmp_path / "broken.py"
    script.write_text(
        "import runpy\n"
        "from tracker.runners.probe.instruments.training import gradients\n"
        "gradients._norm = lambda *_: {}[0]\n"
        f"runpy.run_path({str(VARIANTS)!r})\n"
    )
    recorded, bare = record(script, "plain"), record(VARIANTS, "plain", probe=False)
    assert [event.instrument for event in recorded.events("instrument_failed")] == ["gradients"]
    warnings = [line for line in recorded.outputs[0].splitlines() if line.startswith("tracker:")]
    assert told(recorded.outputs[0]) == told(bare.outputs[0])
    assert [bool(step.digests) for step in recorded.events("step")] == [True] * 4
    assert (warnings, recorded.assessment.coverage.not_checked) == snapshot


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_job_on_a_gpu_is_recorded(cli):
    output = cli("run", "--", sys.executable, VARIANTS, "cuda").stdout
    rows = cli.sql("SELECT loss, overflow FROM steps ORDER BY step")
    assert [row["loss"] for row in rows] == pytest.approx(told(output)["losses"], rel=1e-6)
    assert [row["overflow"] for row in rows] == [False, True, False, False]
