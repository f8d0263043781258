"""Every strategy ends with the weights that a single process does."""

import re

import pytest
import torch

from tracker.runners.reference.models import build
from tracker.runners.reference.recipe import Recipe

# With each, the error allowed in a parameter, as a share of how far training has moved it.
GPT = {"model": "gpt", "steps": 2, "batch": 12}
RECIPES = [
    (GPT | {"optimizer": "sgd", "clip": 0.1, "seed": 1}, 1e-3),
    (GPT | {"optimizer": "sgd", "precision": "bf16"}, 1e-1),
    (GPT | {"optimizer": "sgd", "precision": "fp16", "clip": 0.1}, 2e-2),
    (GPT | {"optimizer": "adamw"}, 5e-2),
]


@pytest.fixture(scope="module")
def single(trained):
    return trained(*(recipe for recipe, _ in RECIPES))


@pytest.mark.parametrize(
    ("strategies", "ranks"),
    [(["ddp", "fsdp"], 3), (["tp", "pp"], 2), (["row", "column-ddp"], 1), (["tp-pp"], 4)],
)
def test_a_strategy_computes_what_one_process_does(trained, single, strategies, ranks):
    recipes = [recipe | {"strategy": name} for name in strategies for recipe, _ in RECIPES]
    results = iter(trained(*recipes, ranks=ranks))
    for _ in strategies:
        for (recipe, tolerance), expected in zip(RECIPES, single, strict=True):
            assert worst_error(next(results), expected, recipe) < tolerance


def test_rows_and_columns_on_four_ranks_compute_what_one_process_does(trained):
    recipe = {"optimizer": "sgd", "steps": 2, "clip": 0.1}
    (expected,) = trained(recipe)
    names = ["row", "column", "row-ddp", "column-ddp"]
    for weights in trained(*(recipe | {"strategy": name} for name in names), ranks=4):
        assert worst_error(weights, expected, recipe) < 1e-3


@pytest.mark.parametrize(
    ("model", "strategies"),
    [("gpt", ["zero", "hsdp", "sp", "cp", "fsdp-tp"]), ("moe", ["ep"])],
)
def test_four_ranks_clip_and_update_as_one_process_does(trained, model, strategies):
    recipe = GPT | {"model": model, "optimizer": "sgd", "clip": 0.1}
    (expected,) = trained(recipe)
    for weights in trained(*(recipe | {"strategy": name} for name in strategies), ranks=4):
        assert worst_error(weights, expected, recipe) < 1e-3


def worst_error(weights, expected, recipe):
    start = build(Recipe(**recipe)).state_dict()
    assert weights.keys() == start.keys()
    errors = [(weights[n] - expected[n]).norm() / (expected[n] - start[n]).norm() for n in start]
    return torch.stack(errors).max()


def test_a_scaled_pipeline_is_recorded_with_the_loss_that_it_prints(record):
    arguments = "--model gpt --strategy pp --precision fp16 --steps 2"
    job = record("-m", "tracker.runners.reference", *arguments.split(), ranks=2)
    printed = [float(loss) for loss in re.findall(r"step \d loss (\S+)", job.outputs[1])]
    recorded = [step.loss for step in job.events("step", rank=1)]
    assert len(printed) == 2 and recorded == pytest.approx(printed, abs=1e-3)
