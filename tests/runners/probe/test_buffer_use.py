import pytest
import torch
import torch.nn.functional as F
from torch import nn

from runners.probe.models.buffer_table import slots_of
from runners.probe.models.buffer_use import Use, use_of


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))


class ReturnsEarly(Holder):
    def forward(self, x):
        if self.training and x.dim() > 1:
            self.mean.lerp_(x.mean(0), 0.1)
            return x - x.mean(0)
        return x - self.mean


class CallsBatchNorm(Holder):
    def forward(self, x):
        return F.batch_norm(x, self.mean, torch.ones_like(self.mean), training=self.training)


class TakesItsDevice(Holder):
    def forward(self, x):
        self.mean += x.sum(0)
        return x.to(self.mean.device)


class Reports(Holder):
    def forward(self, x):
        return x, {"mean": self.mean}


class ThroughAProperty(Holder):
    @property
    def shift(self):
        return 2 * self.mean

    def forward(self, x):
        with torch.no_grad():
            for part in self.shift:
                x.sub_(part)
        return x


class FeedsAnother(Holder):
    def forward(self, x):
        self.centre.data.copy_(self.mean / 2)
        return x - self.centre


@pytest.mark.parametrize(
    ("kind", "training", "use"),
    [
        (Holder, True, Use.UNKNOWN),
        (ReturnsEarly, True, Use.WRITTEN),
        (ReturnsEarly, False, Use.OUTPUT),
        (CallsBatchNorm, True, Use.WRITTEN),
        (TakesItsDevice, True, Use.WRITTEN),
        (Reports, True, Use.INDIRECT),
        (FeedsAnother, True, Use.INDIRECT),
        (ThroughAProperty, True, Use.OUTPUT),
    ],
)
def test_the_source_shows_whether_the_result_depends_on_a_buffer(kind, training, use):
    assert use_of(kind, "mean", training) is use


class Statistics(TakesItsDevice):
    def centre(self, x):
        return x - self.mean


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.applied, self.read, self.watched = Statistics(), Statistics(), Statistics()

    def forward(self, x):
        return (self.applied.centre(self.watched(x)) * self.read.mean).mean()


def test_a_parent_may_use_a_buffer_that_its_owner_only_writes():
    rows = [slot.row for slot in slots_of("Parent", Parent())]
    assert {row.name: row.feeds_output for row in rows} == {"applied.mean": True, "read.mean": True}
