import math
import shutil
import struct
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tracker.runners.probe.checksums import c_kernel, library, portable
from tracker.runners.probe.checksums.c_kernel import CKernel
from tracker.runners.probe.checksums.definition import BLOCK, column_keys
from tracker.runners.probe.checksums.dispatch import Replay, host_kernel, measure
from tracker.runners.probe.device.plans import locate

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
RARE = [torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128, torch.uint16]
needs_compiler = pytest.mark.skipif(not library.compiler(), reason="no C compiler")


def by_torch(tensor):
    found = portable.measure_alike([tensor])
    return found.digests[0], found.norms[0]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernel") / "kernel.so"
    subprocess.run([library.compiler(), *library.FLAGS, *library.sources(), "-o", path], check=True)
    return str(path)


@pytest.fixture(
    scope="module",
    params=["torch", *(pytest.param(n, marks=needs_compiler) for n in ("c", "avx2", "avx512"))],
)
def path(request):
    """Each way of measuring one tensor. A processor without an extension uses a narrower one."""
    if request.param == "torch":
        return by_torch
    widest = ("c", "avx2", "avx512").index(request.param)
    kernel = CKernel(library.open_library(request.getfixturevalue("built"), widest))

    def by_kernel(tensor):
        taken, found = kernel.measure(locate([tensor]))
        left = not taken
        assert not left or tensor.dtype in RARE
        return by_torch(tensor) if left else (found.digests[0], found.norms[0])

    return by_kernel


def split_mix(number):
    key = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
    return key ^ key >> 31 | 1


COLUMNS = [((split_mix(c - BLOCK) ^ 2**63) - 2**63) >> 32 | 1 for c in range(BLOCK)]


def bytes_of(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def by_definition(tensor):
    raw, code = bytes(bytes_of(tensor).tolist()), {1: "b", 2: "h"}.get(tensor.element_size(), "i")
    words = [word for (word,) in struct.iter_unpack(f"<{code}", raw)]
    digest = sum(w * COLUMNS[i % BLOCK] * split_mix(i // BLOCK) for i, w in enumerate(words))
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return digest % 2**64, math.hypot(*values.double().flatten().tolist())


@st.composite
def tensors(draw, dtypes=(*FLOATS, *INTEGERS, *RARE, torch.bool), strided=True):
    dtype = draw(st.sampled_from(dtypes))
    shape = draw(
        st.lists(st.integers(1, 9), max_size=4)
        | st.sampled_from([[BLOCK], [BLOCK + 1], [3, BLOCK - 1], [2, 64, 3, 3], [48, 64]])
    )
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    values = torch.randn(shape, generator=generator, dtype=torch.complex128) * 30
    if not dtype.is_complex:
        values = values.real if dtype.is_floating_point else values.real.long()
    tensor = values.to(dtype).contiguous().clone()
    if not strided or not shape:
        return tensor
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[draw(st.integers(0, min(1, len(tensor) - 1))) :: draw(st.integers(1, 3))]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


@settings(max_examples=120)
@given(tensors())
def test_every_path_follows_the_definition(path, tensor):
    digest, norm = by_definition(tensor)
    assert path(tensor) == (digest, pytest.approx(norm, rel=1e-12))


def test_stored_digests_keep_their_meaning(path):
    assert path(torch.arange(5000.0))[0] == 0x50EBCB0D442B1000
    assert path(torch.arange(-99.0, 99).bfloat16())[0] == 0x53A2B9B863BF31A6
    assert len(set(column_keys(torch.device("cpu")).tolist())) == BLOCK


@given(tensors([*FLOATS, *INTEGERS, *RARE], strided=False), st.data())
def test_any_flipped_bit_changes_the_digest(path, tensor, data):
    raw = bytes_of(tensor)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert path(raw.view(tensor.dtype))[0] != path(tensor)[0]


@given(tensors([*FLOATS, *INTEGERS], strided=False), st.data())
def test_any_swap_changes_the_digest(path, tensor, data):
    flat = tensor.view(-1)
    one, other = (data.draw(st.integers(0, len(flat) - 1)) for _ in range(2))
    assume(flat[one] != flat[other])
    swapped = flat.clone()
    swapped[[one, other]] = flat[[other, one]]
    assert path(swapped)[0] != path(flat)[0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_changes_of_sign_never_cancel(path, dtype):
    generator = torch.Generator().manual_seed(0)
    tensor = torch.randn(4, BLOCK, generator=generator).to(dtype)
    digests = [path(tensor)[0], path(-tensor)[0], path(tensor[[1, 0, 2, 3]])[0]]
    for column in range(0, BLOCK - 1, 25):
        for rows, width in ((1, 1), (1, 2), (2, 1), (2, 2), (4, 1)):
            changed = tensor.clone()
            changed[:rows, column : column + width] *= -1
            digests.append(path(changed)[0])
    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize("length", [3, 2 * BLOCK])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_norm_tells_zero_and_non_finite_values_exactly(path, dtype, length):
    limits = torch.finfo(dtype)
    tensor = torch.zeros(length, dtype=dtype)
    assert path(tensor) == (0, 0.0)
    assert path(-tensor)[1] == 0
    assert limits.max <= path(torch.full_like(tensor, limits.max))[1] < math.inf
    for value in (limits.tiny * limits.eps, limits.max, math.inf, -math.inf, math.nan):
        tensor[-2] = value
        assert path(tensor)[1] == pytest.approx(abs(value), rel=1e-12, abs=0, nan_ok=True)


@settings(max_examples=40)
@given(st.lists(tensors([torch.float32, torch.complex128]), min_size=1, max_size=6))
def test_cutting_and_packing_into_batches_changes_nothing(group):
    group = [tensor for tensor in group if tensor.dtype == group[0].dtype]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(portable.BATCH, "cpu", 1500)
        patch.setattr(portable, "MAX_BLOCKS", 3)
        found = portable.measure_alike(group)
    expected = [by_definition(tensor) for tensor in group]
    assert list(found.digests) == [digest for digest, _ in expected]
    assert list(found.norms) == pytest.approx([norm for _, norm in expected], rel=1e-12)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, *RARE, torch.bool])
@pytest.mark.parametrize("shape", [(), (5, 3), (BLOCK // 4,)])
def test_stacking_small_tensors_changes_nothing(dtype, shape, monkeypatch):
    monkeypatch.setitem(portable.BATCH, "cpu", 16 * BLOCK)
    values = torch.randn(40, *shape, generator=torch.Generator().manual_seed(0)).abs() * 30
    group = [one.t() for one in values.to(dtype)] + [torch.ones(7).to(dtype)]
    with torch.autocast("cpu"):
        found = portable.measure_alike(group)
    digests, norms = zip(*map(by_definition, group), strict=True)
    assert tuple(found.digests) == digests
    assert tuple(found.norms) == pytest.approx(norms, rel=1e-12)


@pytest.fixture(params=["torch", *(pytest.param(n, marks=needs_compiler) for n in ("c", "replay"))])
def chosen(request, monkeypatch):
    """`measure` itself, with and without the C kernel, and where it has a plan to replay."""
    kernel = None
    if request.param != "torch":
        kernel = CKernel(library.open_library(request.getfixturevalue("built")))
    monkeypatch.setattr(c_kernel.CKernelLoader, "get", lambda _: kernel)
    monkeypatch.setattr(host_kernel(), "loaded", kernel)
    return partial(measure, replay=Replay()) if request.param == "replay" else measure


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_way_that_values_are_held_does_not_matter(chosen):
    dense = torch.arange(-900.0, 1500).view(40, 60).relu()
    twice = torch.cat([dense.to_sparse(1).indices()] * 2, dim=1)
    halves = torch.cat([dense.to_sparse(1).values() / 2] * 2)
    forms = [
        torch.nn.Parameter(dense),
        dense.to_sparse(),
        dense.to_sparse_csr(),
        torch.sparse_coo_tensor(twice, halves, dense.shape),
        dense.view(2, 20, 6, 10).contiguous(memory_format=torch.channels_last),
        torch.complex(dense, -dense).conj().imag,
    ]
    digest, norm = by_definition(dense)
    found = chosen(forms)
    assert list(found.digests) == [digest] * len(forms)
    assert list(found.norms) == pytest.approx([norm] * len(forms))
    conjugate = torch.complex(dense, dense).conj()
    assert chosen([conjugate]) == chosen([conjugate.resolve_conj()])


def test_tensors_with_nothing_to_read_measure_zero_beside_the_others(chosen):
    freed = torch.ones(10)
    view = freed[2:]
    freed.untyped_storage().resize_(0)
    blank = [None, torch.ones(0, 4), torch.ones(3, device="meta"), freed, view]
    blank.append(torch.zeros(3).to_sparse())
    real = [torch.ones(3), torch.ones(2, dtype=torch.complex64), torch.tensor(7)]
    found = chosen([real[0], *blank, *real[1:]])
    first, *rest = (by_definition(tensor)[0] for tensor in real)
    assert list(found.digests) == [first, *[0] * len(blank), *rest]
    assert list(found.norms[1:-2]) == [0] * len(blank)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        torch.enable_grad,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_measuring_ignores_the_mode_and_leaves_no_trace(chosen, mode):
    group = [torch.nn.Parameter(torch.arange(9.0)), torch.arange(BLOCK), torch.ones(5).half()]
    expected = [by_definition(tensor.detach())[0] for tensor in group]
    random_state = torch.get_rng_state()
    with mode():
        assert list(chosen(group).digests) == expected
    assert list(chosen(group).digests) == expected
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(tensor._version for tensor in group)


@pytest.fixture
def no_build_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TRACKER_KERNEL", raising=False)
    monkeypatch.setattr(library, "FOLDER", str(tmp_path))


@needs_compiler
def test_the_kernel_is_built_in_the_background_and_then_used(no_build_yet, monkeypatch):
    monkeypatch.setattr(library, "RETRY_S", 600)
    host, deadline = c_kernel.CKernelLoader(), time.monotonic() + 600
    assert host.get() is None
    while host.get() is None:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert host.get().measure(locate([torch.ones(4)]))[1].norms[0] == 2


def test_without_a_compiler_there_is_no_kernel_and_no_complaint(no_build_yet, monkeypatch, capfd):
    monkeypatch.setenv("PATH", "")
    assert c_kernel.CKernelLoader().get() is None
    assert capfd.readouterr().err == ""


@needs_compiler
def test_a_kernel_that_disagrees_with_torch_is_refused(no_build_yet, tmp_path, capfd, snapshot):
    wrong = shutil.copytree(library.SOURCE, tmp_path / "wrong")
    keys = wrong / "blocks.h"
    keys.write_text(keys.read_text().replace("key >> 27", "key >> 26"))
    command = [library.compiler(), "-shared", "-fPIC", *wrong.glob("*.c"), "-lm"]
    subprocess.run([*command, "-o", tmp_path / "_kernel.so"], check=True)
    assert c_kernel.CKernelLoader().get() is None
    assert capfd.readouterr().err == snapshot


def test_importing_it_loads_neither_torch_nor_ctypes():
    script = "import sys, tracker.runners.probe.checksums.dispatch\n"
    script += "print({'torch', 'ctypes'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
