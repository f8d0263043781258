"""The sketches of NumPy arrays, by which OneFlow's runs are compared with torch's."""

import base64

import numpy as np
import pytest
import torch

from tracker.runners.probe.sketches.arrays import sketch_arrays
from tracker.runners.probe.sketches.kernel import sketch


def record(packed):
    return np.frombuffer(base64.b64decode(packed), "f4")


@pytest.mark.parametrize("shape", [(), (7,), (5000,), (600, 3), (3, 2100), (2, 3, 4), (4, 3, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_array_has_the_sketch_of_the_same_tensor(shape, dtype):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)

    own, expected = record(sketch_arrays([(3, tensor.numpy())])), record(sketch({3: tensor}))

    assert own == pytest.approx(expected, abs=1e-5 * float(expected[1]))


def test_values_that_are_not_finite_raise_nothing_in_a_job_that_has_made_them_errors():
    with np.errstate(all="raise"):
        packed = sketch_arrays([(0, np.array([np.inf, -np.inf], "f4"))])

    assert record(packed)[1] == np.inf
