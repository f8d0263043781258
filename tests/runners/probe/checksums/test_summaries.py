import math
import sys
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runners.probe.checksums.test_measure import built, needs_compiler  # noqa: F401
from tracker.runners.probe.checksums import library
from tracker.runners.probe.checksums.c_kernel import CKernel
from tracker.runners.probe.checksums.definition import Measures, norm_of
from tracker.runners.probe.checksums.dispatch import host_kernel
from tracker.runners.probe.checksums.gradient_marks import NONE, mark
from tracker.runners.probe.checksums.summaries import Norms, mark_all, norms_from, pack_codes
from tracker.runners.probe.norm_codes import pack_norms

# A faulty device may leave any bits.
NORMS = st.floats() | st.floats(1e-3, 1e3) | st.sampled_from([0.0, sys.float_info.max])


@pytest.fixture(scope="module", params=["python", pytest.param("c", marks=needs_compiler)])
def path(request):
    kernel = None
    if request.param == "c":
        kernel = CKernel(library.open_library(request.getfixturevalue("built")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_kernel(), "loaded", kernel)
        yield


@given(st.lists(st.tuples(st.integers(0, 2**64 - 1), NORMS, st.booleans()), min_size=1))
def test_every_path_gives_the_marks_of_the_definition(path, gradients):
    digests, norms, present = zip(*gradients, strict=True)
    found = mark_all(Measures(array("Q", digests), array("d", norms)), bytes(present))
    assert list(found) == [mark(digest, norm) if has else NONE for digest, norm, has in gradients]


@given(st.lists(st.none() | NORMS), NORMS.filter(bool))
def test_every_path_gives_the_codes_of_the_definition(path, norms, divisor):
    part = norms_from({at: norm for at, norm in enumerate(norms) if norm is not None}, divisor)
    expected = pack_norms([None if norm is None else norm / divisor for norm in norms])
    assert pack_codes(len(norms), [part]) == expected


def test_a_later_part_replaces_an_earlier_one(path):
    parts = [Norms(array("q", [0, 2]), array("d", [2, 9, 4]), 2), norms_from({2: 7.0})]
    assert pack_codes(4, parts) == pack_norms([1, None, 7, None])


@pytest.mark.parametrize(("squares", "norm"), [([-4.0], 2), ([-math.inf], math.inf)])
def test_any_bits_from_a_device_give_some_norm(squares, norm):
    assert norm_of(squares) == norm
