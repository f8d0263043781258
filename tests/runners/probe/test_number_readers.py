"""The quick readers give what `number` gives, or nothing."""

import numpy as np
import pytest
import torch

from tracker.runners.probe.instruments.script.values import number, number_reader

SCALARS = [True, 3, 2**70, np.float32(0.1), np.float64(0.1), np.int64(-3), torch.tensor(3)]
SCALARS += [torch.tensor(0.1, requires_grad=True), torch.arange(4.0)[2], torch.tensor(True)]


@pytest.mark.parametrize("value", SCALARS, ids=repr)
def test_a_scalar_is_read_as_by_number(value):
    assert repr(number_reader(type(value))(value)) == repr(number(value))


def test_a_tensor_that_holds_no_one_real_number_gives_none():
    whole = torch.arange(4.0)
    freed = [whole[0], whole[2]]
    whole.untyped_storage().resize_(0)
    others = [torch.ones(2), torch.ones(0), torch.tensor(1j), torch.ones((), device="meta")]
    tensors = [*freed, *others, torch.ones(1).to_sparse()]
    assert [number_reader(torch.Tensor)(tensor) for tensor in tensors] == [None] * len(tensors)
