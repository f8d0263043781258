"""Buffers that replicas must share and do not, and buffers that are rightly each rank's own."""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import (
    BATCH,
    CLASSES,
    WIDTH,
    SplitBlock,
    average,
    average_gradients,
    batch,
    ddp,
    main,
    network,
    rank,
    same_batch,
    train,
)
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric


def with_layers(**layers):
    """They come after the stem."""
    model = network()
    model.act = nn.Sequential(nn.Tanh())
    for name, layer in layers.items():
        model.act.add_module(name, layer)
    return model


def from_loader(steps=12):
    """A loss whose batches come from a DataLoader."""
    batches = iter(DataLoader([batch(step) for step in range(steps)], batch_size=None))

    def loss(model, step):
        inputs, labels = next(batches)
        return F.cross_entropy(model(inputs), labels)

    return loss


class Whiten(nn.Module):
    """Applies running statistics, which it replaces rather than writes to."""

    def __init__(self, reduces=lambda call: False):
        super().__init__()
        self.reduces, self.calls = reduces, itertools.count(1)
        self.register_buffer("running_mean", torch.zeros(WIDTH))

    def forward(self, x):
        mean = x.detach().mean(0)
        if self.reduces(next(self.calls)):
            average([mean])
        self.running_mean = 0.9 * self.running_mean + 0.1 * mean
        return x - self.running_mean


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 5, bias=False)
        self.register_buffer("expert_bias", torch.zeros(5))
        self.register_buffer("tokens_per_expert", torch.zeros(5), persistent=False)

    def forward(self, x):
        scores = self.gate(x).sigmoid()
        chosen = (scores + self.expert_bias).argmax(1, keepdim=True)
        self.tokens_per_expert += F.one_hot(chosen[:, 0], 5).sum(0)
        return x * scores.gather(1, chosen)

    def balance(self):
        self.expert_bias.data += 0.01 * (self.tokens_per_expert.mean() - self.tokens_per_expert)
        self.tokens_per_expert.zero_()


class Features(nn.Module):
    def __init__(self, seed):
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.register_buffer("omega", torch.randn(WIDTH, WIDTH, generator=generator))

    def forward(self, x):
        return (x @ self.omega).sin()


class CentredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(CLASSES))

    def forward(self, scores, labels):
        loss = F.cross_entropy(scores - self.center, labels)
        self.center.lerp_(scores.detach().mean(0), 0.1)
        return loss


def normaliser_no_longer_reduced():
    model = with_layers(whiten=Whiten(lambda call: call < 37))
    train(ddp(model, broadcast_buffers=False), steps=44)


def router_balanced_per_rank_under_fsdp():
    model = fully_shard(with_layers(moe=Router()), mesh=init_device_mesh("cpu", (2,)))
    train(model, before=lambda step: model.act.moe.balance())


def projection_seeded_on_one_rank():
    model = with_layers(features=Features(seed=rank() // 2))
    train(model, before=average_gradients(model))


def centre_in_the_loss():
    criterion = CentredLoss()
    train(ddp(network()), loss=lambda model, step: criterion(model(batch(step)[0]), batch(step)[1]))


def torchs_own_layers():
    model = with_layers(quantise=FakeQuantize())
    torch.manual_seed(rank())
    nn.utils.spectral_norm(model.stem)
    nn.utils.parametrizations.spectral_norm(model.head)
    train(ddp(model, broadcast_buffers=False))


def overwritten_by_ddp():
    train(ddp(with_layers(whiten=Whiten())))


def compiled_whole():
    model = with_layers(features=Features(seed=rank()), carry=Recurrent())
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    train(compiled, before=average_gradients(model))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


class Standardise(nn.Module):
    """A batch norm, which neither its name nor its class gives away."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        mean = self.mean
        if self.training:
            mean = x.mean(0)
            self.mean.lerp_(mean.detach(), 0.1)
        return x - mean


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("hidden", torch.zeros(BATCH, WIDTH))

    def forward(self, x):
        x = (x + self.hidden).tanh()
        self.hidden = x.detach()
        return x


class Table(nn.Module):
    """Grows with the longest input that its rank has seen."""

    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.zeros(1))

    def forward(self, x):
        self.angles = torch.arange(WIDTH + rank() + len(self.angles)) / 99
        return x + self.angles[:WIDTH]


class Watch(nn.Module):
    def __init__(self):
        super().__init__()
        self.metric = MeanMetric()
        self.register_buffer("activation_mean", torch.zeros(WIDTH))
        self.register_buffer("best_loss", torch.zeros(()))

    def forward(self, x):
        self.metric.update(x.detach())
        self.activation_mean.lerp_(x.detach().mean(0), 0.1)
        return x


class Norm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) + 0 * self.running_mean.clone()


class Rescale(nn.Module):
    """Keeps the scale that it takes from each batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale = x.detach().abs().max()
        return x / self.scale


class RotaryEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.rand(WIDTH), persistent=False)

    def forward(self, x):
        return x * self.inv_freq.cos()


def constants_loaded_on_rank_zero():
    model = with_layers(frozen=nn.BatchNorm1d(WIDTH).eval(), rope=RotaryEmbedding())
    if rank() == 0:
        model.act.frozen.running_var.fill_(2)
        model.act.rope.inv_freq.fill_(0.5)
    train(fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def scripted_and_frozen():
    frozen = nn.Sequential(nn.Linear(WIDTH, WIDTH).requires_grad_(False), Features(seed=0))
    train(ddp(with_layers(scripted=torch.jit.script(frozen))))


def averaged_rarely():
    model = with_layers(whiten=Whiten())

    def after(step):
        if step == 270:
            average([model.act.whiten.running_mean])

    train(ddp(model, broadcast_buffers=False), steps=272, after=after)


def each_ranks_own():
    layers = {kind.__name__: kind() for kind in (Standardise, Recurrent, Table, Watch, Rescale)}
    model = with_layers(**layers, norm=Norm(WIDTH), ignored=Features(seed=rank()))
    model._ddp_params_and_buffers_to_ignore = ["act.ignored.omega"]
    watch = layers["Watch"].best_loss
    train(ddp(model, broadcast_buffers=False), after=lambda step: watch.add_(rank()))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(WIDTH))

    def forward(self, x):
        x, self.mask = x * self.mask, (x.detach()[0] > 0).float()
        return x


def mask_for_each_pass():
    train(ddp(with_layers(drop=Masked()), broadcast_buffers=False))


def averaged_now_and_then():
    """In place at one period, and through a copy at another."""
    model = with_layers(first=Whiten(), second=Whiten())

    def after(step):
        if step % 5 == 0:
            average([copy := model.act.second.running_mean.clone()])
            model.act.second.running_mean.copy_(copy)

    def reduce_first(module, inputs):
        if next(calls) % 4 == 0:
            average([module.running_mean])

    calls = itertools.count(1)
    model.act.first.register_forward_pre_hook(reduce_first)
    train(model, steps=14, loss=from_loader(14), before=average_gradients(model), after=after)


def averaged_unseen():
    """With no loader and no wrapper, nothing shows where a forward pass begins."""
    model = with_layers(whiten=Whiten())

    def after(step):
        average([copy := model.act.whiten.running_mean.clone()])
        model.act.whiten.running_mean = copy

    train(model, before=average_gradients(model), after=after)


def sharded_with_the_layer():
    model = SplitBlock()
    model.inner = Features(seed=rank())
    train(model, loss=same_batch)


def following_a_drift():
    model = with_layers(whiten=Whiten(lambda call: call < 5))

    def before(step):
        model.head.bias.data += step == 3 and dist.get_rank()

    train(ddp(model, broadcast_buffers=False), before=before)


if __name__ == "__main__":
    main(globals())
