"""One process trains a model and runs a second one. The argument names what it does to that."""

import copy
import sys
from collections import OrderedDict

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(8, 24), nn.LayerNorm(24)
        self.left, self.right = nn.Linear(24, 12), nn.Linear(24, 12)
        self.head = nn.Linear(12, 3)

    def features(self, x):
        hidden = self.norm(self.stem(x))
        return self.left(hidden).tanh() * self.right(hidden)

    def forward(self, x):
        return self.head(self.features(x))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.both, self.last = nn.Linear(8, 24), nn.Linear(24, 24), nn.Linear(12, 3)

    def forward(self, x):
        left, right = self.both(self.first(x)).chunk(2, 1)
        return self.last(left * right)

    def load_weights(self, state, layers=("first", "both", "last")):
        for kind in ("weight", "bias"):
            both = torch.cat([state[f"left.{kind}"], state[f"right.{kind}"]])
            new = {"first": state[f"stem.{kind}"], "both": both, "last": state[f"head.{kind}"]}
            for layer in layers:
                self.get_parameter(f"{layer}.{kind}").data.copy_(new[layer])


def train(model, count=40, lr=1e-2, optimizer=None):
    """Yields each step's number before its update."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=lr)
    for step in range(1, count + 1):
        with torch.no_grad():
            yield step
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        (model(x) - x[:, :3]).square().mean().backward()
        optimizer.step()


def blend(old, new, rate):
    for own, other in zip(old, new, strict=False):
        own.data.lerp_(other.data.to(own.dtype), rate)


X = torch.randn(4, 8)
model = Net()
second = copy.deepcopy(model).requires_grad_(False)


def wrong_prefix():
    for step in train(model):
        if step % 5 == 0:
            state = {f"module.{name}": value for name, value in model.state_dict().items()}
            second.load_state_dict(state, strict=False)
        second(X)


def one_snapshot():
    engine, snapshot = Fused(), copy.deepcopy(model.state_dict())
    for _ in train(model):
        engine.load_weights(snapshot)
        engine(X)


def fused_layer_skipped():
    engine = Fused().bfloat16()
    engine.load_weights(model.state_dict())
    for _ in train(model):
        engine.load_weights(model.state_dict(), ("first", "last"))
        engine(X.bfloat16())


def stops(count=48, last=16):
    for step in train(model, count):
        if step % 4 == 0 and step <= last:
            second.load_state_dict(model.state_dict())
        second(X)


def stops_late():
    stops(500, 400)


def new_copies_stop():
    for step in train(model):
        if step <= 12:
            behaviour = copy.deepcopy(model)
        behaviour(X)


def used_up_generator():
    pairs = zip(second.parameters(), model.parameters(), strict=True)
    for step in train(model):
        for own, other in pairs if step > 1 else ():
            own.data.lerp_(other, 0.1)
        second(X)


def updates_a_temporary():
    ema = second
    for _ in train(model):
        for own, other in zip(ema.parameters(), model.parameters(), strict=True):
            own = own.lerp(other, 0.1)
        ema(X)


def misses_unfrozen():
    model.stem.requires_grad_(False)
    names = [name for name, one in model.named_parameters() if one.requires_grad]
    for step in train(model):
        model.stem.requires_grad_(step >= 15)
        own, other = ([one.get_parameter(name) for name in names] for one in (second, model))
        torch._foreach_lerp_(own, other, 0.1)
        second(X)


def rounds_away():
    second.bfloat16()
    for _ in train(model):
        blend(second.parameters(), model.parameters(), 1e-3)
        second(X.bfloat16())


def one_left_out():
    engines = [copy.deepcopy(model) for _ in range(3)]
    for _ in train(model):
        for engine in engines[1:]:
            engine.load_state_dict(model.state_dict())
        for engine in engines:
            engine(X)


def one_line_for_two_roles():
    workers = [copy.deepcopy(model) for _ in range(2)]  # the first is a reference
    for _ in train(model):
        workers[1].load_state_dict(model.state_dict())
        for worker in workers:
            worker(X)


def inside_the_model():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = model, second

        def forward(self, x):
            with torch.no_grad():
                blend(list(self.key.parameters())[:-2], self.query.parameters(), 0.1)
                self.key(x)
            return self.query(x)

    for _ in train(Pair()):
        pass


def evaluated_at_the_end():
    for _ in train(model):
        blend(list(second.parameters())[:-2], model.parameters(), 0.1)
    second(X)


def merged(scale=1):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base_layer = base
            self.down = nn.Linear(base.in_features, 2, bias=False)
            self.up = nn.Linear(2, base.out_features, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base_layer(x) + self.up(self.down(x))

    model.requires_grad_(False).head.requires_grad_()
    model.left = left = Adapted(model.left)
    for _ in train(model):
        second.head.load_state_dict(model.head.state_dict())
        second.left.weight.copy_(left.base_layer.weight + scale * left.up.weight @ left.down.weight)
        second(X)


def adapter_not_merged():
    merged(0)


def never_refreshed():
    target = second
    for _ in train(model):
        target(X)


def slow_average():
    for _ in train(model, lr=1e-5):
        blend(second.parameters(), model.parameters(), 1e-4)
        second(X)


def cast_with_a_low_rate():
    second.bfloat16()
    for _ in train(model, lr=1e-5):
        second.load_state_dict(model.state_dict())
        second(X.bfloat16())


def growing_period():
    for step in train(model, 120):
        if step in (2, 4, 8, 16, 32, 64):
            second.load_state_dict(model.state_dict())
        second(X)


def best_so_far():
    for step in train(model, 60):
        if step in (2, 3, 4, 6, 7, 11):
            second.load_state_dict(model.state_dict())
        second(X)


def moved_teacher():
    for step in train(model):
        dtype = torch.float32 if step < 10 else torch.bfloat16
        second.to(dtype)(X.to(dtype))
        second.double()


def late_average():
    average = AveragedModel(model)
    for step in train(model, 60):
        if step > 40 and step % 5 == 0:
            average.update_parameters(model)
        average(X)


def unused_head():
    for _ in train(model):
        blend(list(second.parameters())[:-2], model.parameters(), 0.1)
        second.features(X)


def own_head_and_frozen_stem():
    model.stem.requires_grad_(False)
    engine = nn.Sequential(OrderedDict(policy=second, value=nn.Linear(3, 1)))
    for _ in train(model):
        engine.policy.load_state_dict(model.state_dict())
        engine(X)


def shared_trunk():
    second.stem, second.left.weight.data = model.stem, model.left.weight.data
    for _ in train(model):
        second(X)


def parts_at_two_paces():
    for step in train(model, 57):
        blend(list(second.parameters())[:-2], model.parameters(), 0.1)
        if step % 20 == 0:
            second.head.load_state_dict(model.head.state_dict())
        second(X)


def reference_beside_old_policy():
    kept = copy.deepcopy(model)
    for _ in train(model):
        second.load_state_dict(model.state_dict())
        second(X)
        kept(X)


def reloaded_reference():
    reference, state = second, copy.deepcopy(second.state_dict())
    for _ in train(model):
        reference.load_state_dict(state)
        reference(X)


def never_called():
    for _ in train(model):
        blend(list(second.parameters())[:2], model.parameters(), 0.1)


def large_reference():
    large = nn.Sequential(nn.Embedding(17 << 16, 16, _weight=torch.empty(17 << 16, 16).fill_(0.5)))
    for _ in train(model):
        large(torch.tensor([0]))


def _saves_an_average(averaged, key="ema", after=0):
    """It is a dict of tensors, and never called. The stem is frozen until step 10."""
    average = copy.deepcopy(model.state_dict())
    for step in train(model):
        model.stem.requires_grad_(step > 10)
        for name, value in model.state_dict().items():
            if name.startswith(averaged) and step > after:
                average[name].lerp_(value, 0.001)
        if step % 15 == 1:
            torch.save({"model": model.state_dict(), key: average}, "last.pt")


def saved_without_unfrozen():
    _saves_an_average(("norm", "left", "right", "head"))


def saved_slow_average():
    _saves_an_average("")


def saved_before_it_begins():
    _saves_an_average("", after=35)


def saved_best_from_before_unfreezing():
    for step in train(model):
        model.stem.requires_grad_(step > 10)
        if step < 8:
            blend(second.parameters(), model.parameters(), 0.1)
    torch.save({"model": model.state_dict(), "best_ema": second.state_dict()}, "last.pt")


globals()[sys.argv[1]]()
