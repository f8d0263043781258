import statistics

import pytest
import torch

from tests.runners.probe.checksums.test_measure import built, needs_compiler  # noqa: F401
from tracker.runners.probe.checksums import c_kernel, library
from tracker.runners.probe.checksums.portable import BATCH
from tracker.runners.probe.projections.change import Change
from tracker.runners.probe.projections.definition import DTYPES, ERROR
from tracker.runners.probe.projections.portable import agrees

SHAPE = (48, 1024)


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def only(*index):
    update = torch.zeros(SHAPE)
    update[index] = 1
    return update


UPDATES = {
    "dense": drawn(*SHAPE, seed=1),
    "constant": torch.ones(SHAPE),
    "of rank one": drawn(48, 1, seed=1) * drawn(1024, seed=2),
    "of two rows": only([3, 40]),
    "of one column": only(slice(None), 7) * drawn(*SHAPE, seed=1),
    "tiny": 1e-6 * drawn(*SHAPE, seed=1),
}


def estimate(before, after, seed=1):
    return Change([before], seed).norms([after])[0]


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_estimates_have_the_deviation_that_theory_gives(update):
    before = drawn(*SHAPE)
    after = before + update
    true = (after.double() - before.double()).norm().item()
    errors = [estimate(before, after, seed)[0] / true - 1 for seed in range(200)]
    assert abs(statistics.mean(errors)) < 0.006 and statistics.stdev(errors) < 0.026
    assert max(map(abs, errors)) < ERROR


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_no_change_is_zero_and_one_bit_is_seen(dtype):
    before = drawn(*SHAPE).to(dtype)
    assert estimate(before, before) == (0, pytest.approx(before.double().norm().item()))
    after = before.clone()
    after.view(torch.int16)[5, 6] ^= 1
    true = (after.double() - before.double()).norm().item()
    assert estimate(before, after)[0] == pytest.approx(true, rel=1e-6)


def test_a_tensor_that_has_changed_its_shape_has_no_estimate():
    assert Change([torch.ones(4)], 1).norms([torch.ones(5)]) == {}


@needs_compiler
@pytest.mark.parametrize("widest", [0, 1, 2])
def test_the_c_kernel_projects_as_torch_does(built, widest, monkeypatch):  # noqa: F811
    monkeypatch.setitem(BATCH, "cpu", 3000)  # so that pieces begin within blocks
    kernel = c_kernel.CKernel(library.open_library(built, widest))
    for dtype in DTYPES:
        values = drawn(70, 99).to(getattr(torch, dtype))
        tensors = [values, values.T, values[3:, ::2], values[0, 0], values[:0]]
        assert agrees(kernel.project, tensors, tensors)
        assert not agrees(kernel.project, tensors, [values.flip(0), *tensors[1:]])
