import json
import math
from pathlib import Path

import pytest

from tests.support.scripts import TRAINING
from tracker.runners.probe.norm_codes import pack_norms, unpack_norms

JOB = Path(__file__).parent / "jobs" / "norms.py"
FIELDS = ("grad_norms", "update_norms", "weight_norms")
ROUNDING = 7e-4


def named(run, field, rank=0):
    """For each step, the rank's norms by name; None if it has none."""
    rows = run.events("parameters", rank)[-1].rows
    model = next(row.model for row in rows if row.optimizer is not None)
    packed = (getattr(step, field) for step in run.events("step", rank))
    return [
        own
        and {
            row.name: norm
            for row, norm in zip(rows, unpack_norms(own), strict=True)
            if row.model == model
        }
        for own in packed
    ]


def whole(run, field, shards):
    """Of the first ranks' shards together."""
    return [
        {
            name: None if None in (parts := [own[name] for own in ranks]) else math.hypot(*parts)
            for name in ranks[0]
        }
        for ranks in zip(*(named(run, field, rank) for rank in range(shards)), strict=True)
    ]


def truth(run):
    lines = [line for line in run.outputs[0].splitlines() if line.startswith("norms ")]
    return [json.loads(line.removeprefix("norms ")) for line in lines]


def check(run, shards=1, without=("frozen",), fields=FIELDS):
    expected = truth(run)
    for which, field in enumerate(fields):
        error = run.events("step")[0].update_error if field == "update_norms" else ROUNDING
        for found, true in zip(whole(run, field, shards), expected, strict=True):
            wanted = {
                name: math.nan if norms[which] == math.inf else norms[which]
                for name, norms in true.items()
                if name not in without and norms[which] is not None
            }
            found = {name: norm for name, norm in found.items() if norm is not None}
            assert found == pytest.approx(wanted, rel=error, abs=0, nan_ok=True), field


@pytest.mark.parametrize(
    "ways",
    [
        "tied unused clip twice",
        "clip some",
        "scaler",
        "scaler fused",
        "muon clip",
        "sparse",
        "by_hand clip",
    ],
)
def test_one_process_records_what_its_tensors_show(record, ways):
    run = record(JOB, *ways.split())
    check(run)
    assert not any(step.after_clipping for step in run.events("step"))


def test_an_update_that_bfloat16_rounds_away_is_zero(record):
    check(run := record(JOB, "bf16"))
    assert [step["gain"] for step in named(run, "update_norms")] == [0] * 4
    assert all(step["gain"] > 0 for step in named(run, "grad_norms"))


def test_clipping_an_overflow_leaves_only_the_gradient_that_overflowed(record):
    run = record(JOB, "scaler", "clip")
    steps = named(run, "grad_norms")
    assert [name for name, norm in steps[2].items() if norm is not None] == ["up.bias"]
    assert math.isnan(steps[2]["up.bias"])
    assert steps[3]["up.bias"] == pytest.approx(truth(run)[3]["up.bias"][0], rel=ROUNDING)


@pytest.mark.parametrize(
    ("ways", "ranks", "shards"),
    [
        ("ddp zero clip", 2, 1),
        ("fsdp2 clip twice", 2, 2),
        pytest.param("hsdp clip", 4, 2, marks=pytest.mark.heavy),
        ("fsdp1 clip", 2, 2),
        ("fsdp1 flat clip", 2, 2),
    ],
)
def test_shards_sum_to_the_whole_and_replicas_write_nothing(record, ways, ranks, shards):
    run = record(JOB, *ways.split(), ranks=ranks)
    check(run, shards, without=() if "flat" in ways else ("frozen",))
    for rank in range(shards, ranks):
        assert [named(run, field, rank) for field in FIELDS] == [[None] * 4] * 3


def test_a_gradient_that_is_a_partial_sum_has_no_norm(record):
    run = record(JOB, "partial", ranks=2)
    assert [step["shared"] for step in named(run, "grad_norms")] == [None] * 4
    check(run, 2, without=("shared",), fields=["grad_norms"])
    updates = [step["shared"] for step in named(run, "update_norms")]
    assert updates == pytest.approx([step["shared"][1] for step in truth(run)], rel=ROUNDING)


TWO_MODELS = """
import torch
models = [torch.nn.Linear(4, 1, bias=False), torch.nn.Conv1d(1, 1, 4, bias=False)]
optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in models]
def backward(model):
    model.zero_grad()
    model(torch.full((1, 4), 3.0)).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
"""


def steps_with(run, field):
    return [step.step for step in run.events("step") if getattr(step, field)]


def test_optimizers_that_take_turns_each_have_their_updates_measured(scripts, record):
    loop = "for step in range(48): backward(models[step % 2]); optimizers[step % 2].step()"
    run = record(scripts.write(TWO_MODELS, loop))
    assert steps_with(run, "grad_norms") == list(range(1, 49))
    assert steps_with(run, "update_norms") == [*range(1, 34), 40, 41, 48]
    *_, odd, even = (unpack_norms(s.update_norms) for s in run.events("step") if s.update_norms)
    assert (odd, even) == ([0.5, None], [None, 0.5])


def test_a_clipping_is_undone_after_another_model_has_had_its_pass(scripts, record):
    loop = "for _ in range(3): [*map(backward, models)]; [one.step() for one in optimizers]"
    last = record(scripts.write(TWO_MODELS, loop)).events("step")[-1]
    assert unpack_norms(last.grad_norms) == pytest.approx([6, 6], rel=ROUNDING)


def test_a_clipping_of_unknown_factor_is_marked(scripts, record):
    script = """
        model(torch.ones(2, 4)).sum().backward()
        norm = torch.nn.utils.get_total_norm([one.grad for one in model.parameters()])
        for one in model.parameters():
            one.grad /= norm
        optimizer.step()
    """
    (step,) = record(scripts.write(TRAINING, script)).events("step")
    assert step.after_clipping
    assert math.hypot(*unpack_norms(step.grad_norms)) == pytest.approx(1, rel=ROUNDING)


def test_a_nan_that_clipping_spreads_is_marked_as_after_it(scripts, record):
    script = """
        (model(torch.ones(2, 4)).sum() + model.bias.sum() * float("nan")).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    """
    (step,) = record(scripts.write(TRAINING, script)).events("step")
    assert (
        step.after_clipping and list(map(math.isnan, unpack_norms(step.grad_norms))) == [True] * 2
    )


def test_the_update_of_an_optimizer_with_a_closure_is_measured(scripts, record):
    script = """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        def closure():
            optimizer.zero_grad()
            (loss := model(torch.ones(2, 4)).square().sum()).backward()
            return loss
        before = model.weight.detach().clone()
        optimizer.step(closure)
        print((model.weight - before).norm().item())
    """
    run = record(scripts.write(TRAINING, script))
    (step,) = named(run, "update_norms")
    assert step["weight"] == pytest.approx(float(run.outputs[0]), rel=ROUNDING)


def test_they_can_be_switched_off_or_taken_at_every_step(scripts, record):
    script = scripts.write(TRAINING, "for _ in range(36): train_step()")
    run = record(script, env={"TRACKER_UPDATE_EVERY": "1", "TRACKER_OFF": "gradient_norms"})
    assert (steps_with(run, "update_norms"), steps_with(run, "grad_norms")) == ([*range(1, 37)], [])
    run = record(script, env={"TRACKER_UPDATE_EVERY": "often", "TRACKER_OFF": "gradients"})
    assert steps_with(run, "update_norms") == [*range(1, 33)]
    assert "TRACKER_UPDATE_EVERY is 'often'" in run.outputs[0]
    assert steps_with(record(script, env={"TRACKER_OFF": "update_norms"}), "update_norms") == []


def test_a_long_run_and_a_time_budget_have_fewer_updates_measured(scripts, record):
    script = scripts.write(TRAINING, "for _ in range(580): train_step()")
    found = [step for step in steps_with(record(script), "update_norms") if step >= 240]
    assert found == [240, 248, *range(256, 512, 16), 512, 544, 576]
    thinned = record(script, env={"TRACKER_TIME_BUDGET": "0.01%"})
    assert {step for step in steps_with(thinned, "update_norms") if step > 32} <= {
        64,
        128,
        256,
        512,
    }


def test_a_disk_budget_thins_gradient_norms_but_keeps_a_spike(scripts, record):
    loop = """
        for step in range(1, 128):
            optimizer.zero_grad()
            (model(torch.ones(2, 4)).sum() * (50 if step == 101 else 1)).backward()
            optimizer.step()
    """
    run = record(scripts.write(TRAINING, loop), env={"TRACKER_DISK_BUDGET": "1kB"})
    assert [step for step in steps_with(run, "grad_norms") if step > 64] == [101]


def test_a_packed_norm_is_within_its_rounding():
    norms = [1.7 * 1.0371**power for power in range(-1200, 1200)]
    assert unpack_norms(pack_norms(norms)) == pytest.approx(norms, rel=ROUNDING, abs=0)
    absent, *ends = unpack_norms(pack_norms([None, 0.0, math.inf, math.nan, 1e-300, 1e300]))
    expected = [0, math.nan, math.nan, 5.4e-20, 1.84e19]
    assert absent is None and ends == pytest.approx(expected, rel=0.01, abs=0, nan_ok=True)
