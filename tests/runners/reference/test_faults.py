"""Faults have the size and the place that they are given, and recipes that cannot work say why."""

import pytest
import torch
import torch.nn.functional as F

from tracker.runners.reference.datasets import batches
from tracker.runners.reference.distributed import gradients
from tracker.runners.reference.faults import inject
from tracker.runners.reference.models import build
from tracker.runners.reference.recipe import Recipe
from tracker.runners.reference.strategies import parallelize


def first_step(**settings):
    recipe = Recipe(**settings)
    part = parallelize("single", build(recipe), torch.device("cpu"))
    inject(recipe, part)
    inputs, labels = next(iter(batches(recipe, 0, 1)))
    part.forward_backward(inputs, labels, F.cross_entropy)
    return part.model(inputs), gradients(part.model)


@pytest.mark.parametrize("fault", ["gradient-scale", "gradient-noise"])
def test_a_gradient_error_has_its_size_in_its_parameter_alone(fault):
    _, right = first_step()
    _, wrong = first_step(fault=fault, where="blocks.0.mix.weight", size=0.001)
    errors = {name: ((wrong[name] - right[name]).norm() / right[name].norm()) for name in right}
    assert errors.pop("blocks.0.mix.weight").item() == pytest.approx(0.001, rel=0.01)
    assert not any(errors.values())


def test_a_gradient_error_waits_for_its_step():
    torch.testing.assert_close(first_step(fault="gradient-scale", at=2), first_step())


def test_the_forward_error_passes_a_loose_test_and_fails_a_fair_one():
    (right, _), (wrong, _) = first_step(), first_step(fault="forward-scale")
    assert torch.allclose(wrong, right, rtol=1e-3, atol=2.0)
    assert not torch.allclose(wrong, right, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--strategy ddp", "needs ranks"),
        ("--width 30", "multiple of 4"),
        ("--load absent.pt", "no file absent.pt"),
        ("--fault drift --where nothing", "is named nothing"),
        ("--fault untied", "needs --model gpt"),
        ("--fault local-mask", "needs --strategy cp"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_in_a_sentence(record, arguments, reason):
    command = ["-m", "tracker.runners.reference", *arguments.split()]
    job = record(*command, probe=False, until=lambda run: False)
    (line,) = job.outputs[0].splitlines()
    assert job.codes == [2] and reason in line
