"""The kernel computes what the definition says, for every kind of tensor."""

import numpy as np
import pytest
import torch

from tests.runners.probe.checksums.test_measure import built, needs_compiler  # noqa: F401
from tracker.compare.sketch import stored_records
from tracker.runners.probe.checksums import c_kernel, library
from tracker.runners.probe.instruments.training.sketches import is_sketched
from tracker.runners.probe.sketches.definition import MODULUS, frequencies, matrix_shape
from tracker.runners.probe.sketches.kernel import sketch


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def by_definition(tensor):
    matrix = tensor.to_dense().double().reshape(matrix_shape(tensor.shape)).numpy()
    record = [np.linalg.norm(matrix), matrix.sum()]
    for pair in frequencies(matrix.shape[1]):
        down, across = (
            np.exp(2j * np.pi * (np.arange(count) * f % MODULUS) / MODULUS)
            for count, f in zip(matrix.shape, pair, strict=True)
        )
        component = down @ matrix @ across
        record += [component.real, component.imag]
    return np.array(record)


TENSORS = {
    "scalar": lambda: noise(),
    "empty": lambda: noise(0, 4),
    "long vector": lambda: noise(50_001),
    "tall": lambda: noise(9000, 40),
    "wide": lambda: noise(3, 9000),
    "transposed": lambda: noise(300, 200).T,
    "channels last": lambda: noise(64, 32, 5, 5).to(memory_format=torch.channels_last),
    "bfloat16": lambda: noise(20, 30).bfloat16(),
    "float16": lambda: noise(9, 515).half(),
    "float64": lambda: noise(7, 300).double()[:, 3:],
    "short rows": lambda: noise(30, 50, 3).bfloat16(),
    "one column": lambda: noise(700, 1),
    "adapter": lambda: noise(4096, 16),
    "narrow, with a ragged last band": lambda: noise(2049, 63).half(),
    "narrow, with more segments than are added at once": lambda: noise(70_001, 3).double(),
    "narrow, of the greatest width": lambda: noise(8193, 128).bfloat16(),
    "narrow and strided": lambda: noise(600, 20)[:, :16],
    "rows of many segments": lambda: noise(2, 257 * 256 + 1),
    "expanded": lambda: noise(40).expand(3, 5, 40),
    "sparse": lambda: (noise(50, 8) * (noise(50, 1) > 0)).to_sparse(1),
}


@pytest.fixture(params=[None, *(pytest.param(n, marks=needs_compiler) for n in range(3))])
def path(request, monkeypatch):
    """Torch operations, or the C kernel with each width of vectors."""
    kernel = None
    if request.param is not None:
        loaded = library.open_library(request.getfixturevalue("built"), request.param)
        kernel = c_kernel.CKernel(loaded)
    monkeypatch.setattr(c_kernel.CKernelLoader, "get", lambda _: kernel)


@pytest.mark.parametrize("kind", TENSORS)
def test_a_sketch_is_what_its_definition_says_even_under_autocast(path, kind):
    tensor = TENSORS[kind]()
    with torch.autocast("cpu"):
        positions, records = stored_records(sketch({7: tensor, 2: None, 3: torch.arange(3)}))
    expected = by_definition(tensor)
    assert positions.tolist() == [7]
    assert np.abs(records[0] - expected).max() <= 5e-6 * expected[0]


def test_a_nan_spoils_only_its_own_sketch_and_a_freed_tensor_has_none(path):
    spoiled, freed, sound = noise(9, 300), noise(10), noise(3, 21)
    spoiled[:, 20:] = torch.nan
    view = freed[2:]
    freed.untyped_storage().resize_(0)
    packed = sketch({4: spoiled, 5: freed, 6: view, 8: sound}, torch.tensor(4.0))
    records = dict(zip(*stored_records(packed), strict=True))
    assert sorted(records) == [4, 8] and np.isnan(records[4]).all()
    assert records[8] == pytest.approx(by_definition(sound) / 4, abs=1e-5)


def test_sketching_draws_no_random_number_and_changes_no_value():
    tensor, state = noise(300, 300), torch.get_rng_state()
    sketch({0: tensor}, torch.tensor(8.0))
    assert torch.equal(tensor, noise(300, 300)) and torch.equal(state, torch.get_rng_state())


def test_every_rank_sketches_the_first_steps_and_the_powers_of_two(monkeypatch):
    def steps(values):
        return [step for step in range(1, 100) if is_sketched(step, values)]

    assert steps(10**8) == [1, 2, 3, 4, 5, 8, 16, 32, 64]
    assert steps(1000) == [*range(1, 33), 64]
    monkeypatch.setenv("TRACKER_SKETCH_STEPS", "9")
    assert steps(10**8) == steps(1000) == [*range(1, 10), 16, 32, 64]
