"""Copies that part, and values that differ rightly."""

import torch
import torch.distributed as dist
from loop import (
    CLASSES,
    FEATURES,
    WIDTH,
    SplitBlock,
    average,
    average_gradients,
    batch,
    ddp,
    loss_of,
    main,
    network,
    rank,
    same_batch,
    train,
)
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def rollback_on_rank_zero():
    model = network()

    def after(step):
        if step == 2 and rank() == 0:
            torch.save(model.state_dict(), "early.pt")
        if step == 4 and rank() == 0:
            model.load_state_dict(torch.load("early.pt"))

    train(ddp(model), after=after)


def two_ranks_leave_in_turn():
    model = network()

    def before(step):
        if (step, rank()) in ((3, 1), (6, 3)):
            model.head.weight.grad[0, 0] += 1

    train(ddp(model), before=before)


def drift_mended_by_broadcast():
    model = network()

    def before(step):
        if step == 3 and rank() == 1:
            model.head.bias.data += 1
        if step == 5:
            dist.broadcast(model.head.bias.data, 0)

    train(ddp(model), before=before)


def seeded_by_rank():
    model = network(seed=rank())
    train(model, before=average_gradients(model))


def averaged_by_hand():
    model = network()
    train(model, before=average_gradients(model))


def one_layer_not_averaged():
    model = network()
    train(model, before=average_gradients(model, but="head"))


def one_layer_seeded_by_rank_and_one_not_averaged():
    model = network()
    torch.manual_seed(1 + rank())
    model.stem.reset_parameters()
    train(model, before=average_gradients(model, but="head"))


def never_averaged():
    train(network())


def sweep_over_ranks():
    model = network()
    train(model, torch.optim.SGD(model.parameters(), lr=0.1 * (1 + rank())), loss=same_batch)


def layer_outside_ddp():
    body, head = ddp(network()), nn.Linear(CLASSES, CLASSES)
    train(nn.Sequential(body, head))


def ignored_by_ddp():
    model = network()
    names = ["head.weight", "head.bias"]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    train(ddp(model))


def experts_from_one_seed():
    model = network()
    model.add_module("expert", nn.Linear(CLASSES, CLASSES))
    train(model, before=average_gradients(model, but="expert"))


def experts_behind_all_to_all():
    model = network()

    def loss(model, step):
        inputs, labels = batch(step)
        routed = torch.empty_like(inputs)
        dist.all_to_all_single(routed, inputs)
        return nn.functional.cross_entropy(model(routed), labels)

    train(model, loss=loss, before=average_gradients(model, but="stem"))


def local_sgd_by_hand():
    model = network()
    train(model, after=lambda step: step % 3 or average(model.parameters()))


def federated_rounds():
    model = network()
    for _ in range(3):
        train(model, steps=3)
        average(model.parameters())


def local_sgd():
    model, averager = network(), PeriodicModelAverager(period=3)
    wrapped = ddp(model)
    with wrapped.no_sync():
        train(wrapped, after=lambda step: averager.average_parameters(model.parameters()))


def joined():
    model = ddp(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        with Join([model]):
            train(model, optimizer, steps=3 + 2 * rank())


def zero_redundancy():
    model = ddp(network())
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def zero_by_hand():
    model = ddp(network())
    parameters = list(model.parameters())

    def after(step):
        model.zero_grad()
        for index, parameter in enumerate(parameters):
            dist.broadcast(parameter.data, index % 2)

    train(model, torch.optim.Adam(parameters[rank() :: 2], lr=0.01), after=after)


def split_by_hand():
    train(SplitBlock(inner_norm=True), loss=same_batch)


def backward_all_reduce_missing():
    train(SplitBlock(reduces_backward=False), loss=same_batch)


def split_and_replicated():
    tp = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank() // 2]
    dp = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank() % 2]
    model = ddp(SplitBlock(tp), process_group=dp)
    train(model, loss=lambda model, step: loss_of(model, step, rank() // 2))


def _tensor_parallel(norm_seed):
    torch.manual_seed(0)
    layers = [nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES)]
    model = nn.Sequential(nn.LayerNorm(FEATURES), *layers)
    torch.manual_seed(norm_seed)
    nn.init.normal_(model[0].weight)
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), plan)


def dtensor():
    train(_tensor_parallel(norm_seed=0), loss=same_batch)


def dtensor_norm_seeded_by_rank():
    train(_tensor_parallel(norm_seed=rank()), loss=same_batch)


def hsdp(flip_at=None):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(network(), mesh=mesh)

    def before(step):
        if step == flip_at and rank() == 3:
            model.stem.weight.to_local().data[0, 0] += 1e-6

    train(model, before=before)


def hsdp_shard_drifts():
    hsdp(flip_at=4)


def fsdp_rate_on_one_rank():
    model = fully_shard(network())
    train(model, torch.optim.SGD(model.parameters(), lr=0.1 if rank() else 0.05))


def decay_on_one_rank():
    model = ddp(network())
    train(model, torch.optim.AdamW(model.parameters(), weight_decay=0.1 if rank() == 1 else 0.01))


def _stage(rate):
    """Two stages whose layers have the same names, and start from the same seed."""
    torch.manual_seed(0)
    stage = nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.LayerNorm(FEATURES))
    optimizer = torch.optim.Adam(stage.parameters(), lr=rate)
    for step in range(1, 9):
        inputs, labels = batch(step, shard=0)
        optimizer.zero_grad()
        if rank() == 0:
            outputs = stage(inputs)
            dist.send(outputs.detach(), 1)
            dist.recv(gradient := torch.empty_like(outputs), 1)
            outputs.backward(gradient)
        else:
            dist.recv(inputs, 0)
            nn.functional.cross_entropy(stage(inputs.requires_grad_()), labels).backward()
            dist.send(inputs.grad, 0)
        optimizer.step()


def stages_with_their_own_rates():
    _stage(rate=0.01 * (1 + rank()))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out = nn.Embedding(16, WIDTH), nn.Linear(WIDTH, 16, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.embed(tokens).tanh())


def _next_token(model, step):
    tokens = torch.randint(16, (8,), generator=torch.Generator().manual_seed(step * 9 + rank()))
    return nn.functional.cross_entropy(model(tokens), (tokens + 1) % 16)


def tied():
    train(ddp(Tied()), loss=_next_token)


def untied_by_assignment():
    model = Tied()
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    train(ddp(model), loss=_next_token)


def untied_on_purpose():
    model = Tied()
    model.out.weight = nn.Parameter(torch.randn(16, WIDTH))
    train(ddp(model), loss=_next_token)


def _same_loader(shuffle_seed):
    model = ddp(nn.Sequential(nn.Dropout(0.2), network()))
    examples = [pair for step in range(8) for pair in zip(*batch(step, 0), strict=True)]
    order = torch.Generator().manual_seed(shuffle_seed)
    batches = iter(torch.utils.data.DataLoader(examples, 8, shuffle=True, generator=order))
    torch.manual_seed(rank())

    def loss(model, step):
        inputs, labels = next(batches)
        return nn.functional.cross_entropy(model(inputs), labels)

    train(model, loss=loss)


def same_loader_other_dropout():
    _same_loader(shuffle_seed=0)


def loader_shuffled_by_rank():
    _same_loader(shuffle_seed=rank())


def same_batches_by_hand():
    model = network()
    train(model, loss=same_batch, before=average_gradients(model))


def one_fixed_batch():
    train(ddp(network()), loss=lambda model, step: same_batch(model, 1))


def loss_shared_by_all():
    model = network()

    def loss(model, step):
        own = loss_of(model, step)
        dist.all_reduce(total := own.detach().clone())
        return total + (own - own.detach())

    train(model, loss=loss, before=average_gradients(model))


main(globals())
