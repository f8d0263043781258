"""The norms in SQL, against those that real jobs work out from their whole tensors."""

import json
import math

import pytest

import tracker
from tests.frameworks.case import JOBS
from tests.runners.probe.instruments.training.test_norms import ROUNDING, truth
from tests.support.environments import environment
from tests.support.launcher import Launcher

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def peft():
    launcher = Launcher(environment("peft"), ["peft", "transformers.models.gpt2.modeling_gpt2"])
    yield launcher
    launcher.close()


@pytest.fixture(scope="module")
def deepspeed():
    launcher = Launcher(environment("deepspeed"))
    yield launcher
    launcher.close()


def check(run, gradient_error=ROUNDING):
    rows = tracker.sql("SELECT * FROM parameter_norms WHERE step > 0 AND grad_norm IS NOT NULL")
    found = {(row.step, row.parameter): row for row in rows.itertuples()}
    steps = enumerate(truth(run), 1)
    expected = {(step, name): norms for step, own in steps for name, norms in own.items()}
    assert found.keys() == expected.keys() != set()
    gradients, updates = [], []
    for key, (gradient, update, weight) in expected.items():
        row = found[key]
        assert row.is_estimate and not row.after_clipping
        assert row.grad_norm == pytest.approx(gradient, rel=gradient_error, abs=0), key
        assert row.update_norm == pytest.approx(update, rel=row.update_error, abs=0), key
        if weight:
            assert row.update_ratio == pytest.approx(update / weight, rel=row.update_error), key
        gradients += [abs(row.grad_norm / gradient - 1)] if gradient else []
        updates += [abs(row.update_norm / update - 1)] if update else []
    # For docs/model.md: run with -rP.
    print(f"{len(found)} norms; gradients within {max(gradients):.3%}, updates {max(updates):.1%}")


@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_fine_tune_of_distilgpt2_has_the_norms_of_its_tensors(peft, data, strategy, tuning):
    check(peft.record(data, JOBS / "fine_tune_norms.py", strategy, tuning, ranks=2))


@pytest.mark.parametrize("setting", ["1 bf16", "2 fp16", "3 bf16"])
def test_under_zero_they_are_those_of_the_master_weights(deepspeed, data, setting):
    check(deepspeed.record(data, JOBS / "deepspeed_norms.py", *setting.split(), ranks=2))


def test_every_stage_of_a_deepspeed_pipeline_has_them(deepspeed, data, tmp_path, monkeypatch):
    """The norm by which DeepSpeed clips in fp32 is that of the first stage alone."""
    monkeypatch.chdir(tmp_path)
    run = deepspeed.record(data, JOBS / "deepspeed_pipeline.py", "--clip", "0.01", ranks=2)
    by_name = tracker.sql("FROM parameter_norms").set_index(["step", "parameter"])["grad_norm"]
    stages = [
        [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
        for output in run.outputs
    ]
    clipped_by = [math.hypot(*norms.values()) for norms in stages[0]]
    for rank, told in enumerate(stages):
        assert len(told) == 8
        for step, norms in enumerate(told, 1):
            for name, norm in norms.items():
                assert by_name[step, name] == pytest.approx(norm, rel=ROUNDING), (step, name)
        found = tracker.sql("SELECT grad_norm FROM steps WHERE rank = ? ORDER BY step", [rank])
        assert list(found["grad_norm"]) == pytest.approx(clipped_by)
