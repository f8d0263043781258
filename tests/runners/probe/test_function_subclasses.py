"""A subclass whose own functions have effects, as ColossalAI's parameters gather their shards."""

import torch

from tracker.runners.probe.checksums.dispatch import measure, measure_any
from tracker.runners.probe.device.tensors import local


class Gathering(torch.Tensor):
    calls: list[str] = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


def test_it_is_read_as_a_plain_tensor_without_a_call_of_its_own():
    values = torch.arange(6.0)
    subclass = values.as_subclass(Gathering)

    assert type(local(subclass)) is torch.Tensor
    assert measure_any([subclass]) == measure([values])
    assert Gathering.calls == []
