"""Parameters that no gradient reaches, and their healthy look-alikes."""

import copy
import pickle

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import CLASSES, FEATURES, WIDTH, batch, ddp, loss_of, main, network, rank, train
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 40


class Model(nn.Module):
    """`through(self, inputs)` is its forward pass."""

    def __init__(self, through, **more):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.Tanh())
        self.head = nn.Linear(WIDTH, CLASSES)
        for name, module in more.items():
            setattr(self, name, module)
        self.through, self.step = through, 0

    def forward(self, inputs):
        self.step += torch.is_grad_enabled()
        return self.through(self, inputs)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(WIDTH, 2))
        self.up = nn.Parameter(torch.zeros(2, WIDTH))

    def forward(self, inputs):
        return self.base(inputs) + inputs @ self.down @ self.up


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.adapter, self.is_merged = nn.Linear(WIDTH, WIDTH, bias=False), False

    def forward(self, inputs):
        return self.base(inputs) if self.is_merged else self.base(inputs) + self.adapter(inputs)


def _plain(model, inputs):
    return model.head(model.encoder(inputs))


def _with_layer(model, inputs):
    return model.head(model.layer(model.encoder(inputs)))


def _detached(model, inputs):
    return model.head(model.encoder(inputs).detach())


def _under_no_grad(model, inputs):
    return model.head(torch.no_grad()(model.encoder)(inputs))


def _fit(model, steps=STEPS, **options):
    train(model, torch.optim.AdamW(model.parameters(), lr=0.01), steps, **options)


def _sharded(model):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.encoder)
    return fully_shard(model)


def encoder_detached():
    _fit(Model(_detached))


def sharded_encoder_detached_later():
    def through(model, inputs):
        return (_plain if model.step < 15 else _detached)(model, inputs)

    _fit(_sharded(Model(through)))


def encoder_under_no_grad():
    _fit(Model(_under_no_grad))


def encoder_checkpointed():
    _fit(Model(lambda m, inputs: m.head(checkpoint(m.encoder, inputs, use_reentrant=True))))


def router_behind_argmax():
    def through(model, inputs):
        hidden, chosen = model.encoder(inputs), model.router(inputs).argmax(1, keepdim=True)
        return torch.where(chosen == 0, model.head(hidden), model.other(hidden))

    model = Model(through, router=nn.Linear(FEATURES, 2), other=nn.Linear(WIDTH, CLASSES))
    _fit(ddp(model, find_unused_parameters=True))


def both_factors_zero():
    model = Model(_with_layer, layer=LowRank())
    nn.init.zeros_(model.layer.down)
    _fit(model)


def relu_dies():
    model = network()
    model.act = nn.ReLU()
    _fit(model, after=lambda step: step == 10 and nn.init.constant_(model.norm.bias, -50))


def adapter_left_merged():
    model = Model(_with_layer, layer=Switched())
    _fit(model, after=lambda step: setattr(model.layer, "is_merged", step >= 12))


def compiled_adapter_merged():
    model = Model(_with_layer, layer=Switched())
    model.layer.is_merged = True
    model.layer.compile(backend="eager", fullgraph=True)
    _fit(model)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def copied_and_pickled_while_watched():
    def after(step):
        assert pickle.loads(pickle.dumps(model)).state_dict().keys() == model.state_dict().keys()
        twin = copy.deepcopy(model)
        nn.init.zeros_(twin.head.weight)
        assert torch.equal(twin(batch(step)[0])[0], twin.head.bias)
        watched.append(nn.Module._compiled_call_impl is not None)

    model, watched = Model(_plain, spare=nn.Linear(WIDTH, 2)), []
    _fit(model, after=after)
    assert sum(watched) == 1


def head_run_only_to_validate():
    def through(model, inputs):
        hidden = model.encoder(inputs)
        return model.head(hidden) if torch.is_grad_enabled() else model.other(hidden)

    model = Model(through, other=nn.Linear(WIDTH, CLASSES))
    _fit(model, after=lambda step: torch.no_grad()(loss_of)(model, step))


def factor_starts_at_zero():
    _fit(Model(_with_layer, layer=LowRank()))


def pooler_runs_unused():
    def through(model, inputs):
        model.pooler(hidden := model.encoder(inputs))
        return model.head(hidden)

    _fit(Model(through, pooler=nn.Linear(WIDTH, WIDTH)))


def _with_spare_head(model, inputs):
    hidden = model.encoder(inputs)
    model.value = model.second(hidden[:, :CLASSES]).squeeze(-1)
    return model.head(hidden)


def spare_head_runs():
    def through(model, inputs):
        return _with_spare_head(model, inputs), model.value

    model = ddp(Model(through, second=nn.Linear(CLASSES, 1)), find_unused_parameters=True)
    _fit(model, loss=lambda _, step: loss_of(lambda inputs: model(inputs)[0], step))


def sharded_spare_head_runs():
    _fit(_sharded(Model(_with_spare_head, second=nn.Linear(CLASSES, 1))))


def ignored_head_with_its_own_rate():
    model = Model(_with_spare_head, second=nn.Linear(CLASSES, 1))
    groups = [{"params": part.parameters()} for part in model.children()]
    train(model, torch.optim.Adam(groups), STEPS)


def term_added_as_a_number():
    def loss(model, step):
        return loss_of(model, step) + F.mse_loss(model.value, batch(step)[0][:, 0]).item()

    _fit(Model(_with_spare_head, second=nn.Linear(CLASSES, 1)), loss=loss)


def residual_branch_detached():
    def through(model, inputs):
        hidden = model.encoder(inputs)
        return model.head(hidden + model.second(hidden).detach())

    _fit(Model(through, second=nn.Linear(WIDTH, WIDTH)))


def pretrained_encoder_under_no_grad():
    model = Model(_under_no_grad)
    torch.save(Model(_plain).encoder.state_dict(), "encoder.pt")
    model.encoder.load_state_dict(torch.load("encoder.pt"))
    _fit(model)


def second_loss_begins_late():
    def through(model, inputs):
        hidden = model.encoder(inputs)
        return model.head(hidden) + (model.step > 30) * model.second(hidden)

    _fit(Model(through, second=nn.Linear(WIDTH, CLASSES)))


def tasks_in_stages():
    def through(model, inputs):
        hidden = model.encoder(inputs)
        return [model.head(hidden), model.second(hidden)][model.step > 15]

    _fit(Model(through, second=nn.Linear(WIDTH, CLASSES)))


def slow_copy_in_the_optimizer():
    def through(model, inputs):
        with torch.no_grad():
            guide = model.slow(inputs)
        return model.head(model.encoder(inputs) + guide)

    model = Model(through)
    model.slow = copy.deepcopy(model.encoder)
    _fit(model)


def adapted_tower_without_its_inputs():
    _fit(Model(_plain, tower=nn.Sequential(Switched(), Switched())))


def expert_given_no_rows():
    def through(model, inputs):
        hidden = model.encoder(inputs)
        return model.head(torch.cat([model.routes[0](hidden), model.routes[1](hidden[:0])]))

    _fit(Model(through, routes=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))))


def shards_empty_or_zero():
    def through(model, inputs):
        row = model.table(torch.zeros(len(inputs), dtype=torch.long))
        return _plain(model, inputs) * model.gate(row)

    _fit(_sharded(Model(through, table=nn.Embedding(8, WIDTH), gate=nn.Linear(WIDTH, 1))))


def encoder_frozen_later():
    model = Model(_plain)
    _fit(model, after=lambda step: step == 10 and model.encoder.requires_grad_(False))


def sharded_rewards_become_equal():
    def loss(model, step):
        rewards = torch.arange(8.0) * (step < 12)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        return -(advantages * F.log_softmax(model(batch(step)[0]), 1)[:, 0]).mean()

    _fit(_sharded(Model(_plain)), loss=loss)


def _accumulate(passes, per_step):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in range(passes):
        loss_of(model, number).backward()
        if number % per_step == per_step:
            optimizer.step()


def only_measured_beside_an_optimizer():
    _accumulate(STEPS, 4)


def trial_of_a_few_passes():
    _accumulate(20, 64)


def _stages(steps_every):
    """Each rank has a model of its own, and rank 1 steps after every pass."""
    model = network(seed=rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 21):
        loss_of(model, step).backward()
        if rank() == 1 or step % steps_every == 0:
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()


def one_rank_never_steps():
    _stages(steps_every=1000)


def one_rank_accumulates_long():
    _stages(steps_every=18)


if __name__ == "__main__":
    torch.manual_seed(0)
    main(globals())
