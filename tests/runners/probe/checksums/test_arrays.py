import pytest
import torch

from tracker.runners.probe.checksums import arrays, portable
from tracker.runners.probe.checksums.c_kernel import KINDS


@pytest.mark.parametrize("way", [arrays.measure_arrays, arrays._with_numpy])
@pytest.mark.parametrize("kind", KINDS)
def test_an_array_measures_as_the_same_tensor_does(kind, way):
    values = (torch.arange(arrays.PIECE + 1500) % 251 - 100) / 3
    tensors = [values.to(getattr(torch, kind)), values[:7].to(getattr(torch, kind))]
    if tensors[0].is_floating_point():
        tensors.append(tensors[1] / 0)
    bits = [tensor.view(torch.int16) if kind == "bfloat16" else tensor for tensor in tensors]

    found = way([(tensor.numpy(), kind) for tensor in bits])

    expected = portable.measure_alike(tensors)
    assert found.digests == expected.digests
    assert list(found.norms) == pytest.approx(list(expected.norms))
