"""Saves that lack something that was trained, and sound ones that look as if they did."""

import copy
import os
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from loop import SplitBlock, average_gradients, batch, ddp, main, network, rank, same_batch, train
from torch import nn


class _Listed(nn.Module):
    def __init__(self, has_stem):
        super().__init__()
        self.stem = nn.Linear(10, 10) if has_stem else nn.Identity()
        self.layers = [nn.Linear(10, 6), nn.Linear(6, 4)]

    def forward(self, inputs):
        return self.layers[1](self.layers[0](self.stem(inputs)).tanh())


def _save_listed(has_stem):
    model = _Listed(has_stem)
    parts = (model, *model.layers)
    train(model, torch.optim.Adam([p for part in parts for p in part.parameters()]))
    torch.save(model.state_dict(), "final.pt")


def all_layers_in_a_list():
    _save_listed(has_stem=False)


def some_layers_in_a_list():
    _save_listed(has_stem=True)


def _trained():
    model = network()
    train(model)
    return model


def _only(model, *prefixes):
    return {key: value for key, value in model.state_dict().items() if key.startswith(prefixes)}


def head_filtered_out(steps=8):
    model = network()

    def save(step):
        if step == 4:
            torch.save(_only(model, "stem", "norm"), "partial.tmp")
            os.replace("partial.tmp", "partial.pt")

    train(model, steps=steps, after=save)


def head_filtered_out_of_a_long_job():
    head_filtered_out(steps=10**9)


def frozen_later_and_left_out():
    model = network()
    train(model, after=lambda step: model.stem.requires_grad_(step < 4))
    torch.save({n: p.half() for n, p in model.named_parameters() if p.requires_grad}, "final.pt")


def _shards(savers):
    model = SplitBlock()
    train(model, loss=same_batch)
    if rank() in savers:
        torch.save(model.state_dict(), f"rank{rank()}.pt")


def one_shard_saved():
    _shards(savers=[0])


def every_shard_saved():
    _shards(savers=[0, 1])


def shards_saved_to_one_path():
    model = SplitBlock()
    train(model, loss=same_batch)
    for turn in range(2):
        if rank() == turn:
            torch.save(model.state_dict(), "final.pt")
        dist.barrier()


def replicas_saved_to_one_path():
    model = network()
    train(ddp(model))
    for turn in range(2):
        if rank() == turn:
            torch.save(model.state_dict(), "final.pt")
        dist.barrier()


def _shards_in_half(savers):
    state = {key: value.to_local().half() for key, value in _fsdp().items()}
    if rank() in savers:
        torch.save(state, f"rank{rank()}.pt")


def one_shard_saved_in_half():
    _shards_in_half(savers=[0])


def every_shard_saved_in_half():
    _shards_in_half(savers=[0, 1])


def experts_of_one_rank_saved():
    shared = network()
    torch.manual_seed(rank())
    model = nn.Sequential(OrderedDict(shared=shared, expert=nn.Linear(4, 4)))
    train(model, before=average_gradients(model, but=("expert",)))
    if rank() == 0:
        torch.save(model.state_dict(), "final.pt")


def large_parameters_left_partitioned():
    state = _trained().state_dict()
    torch.save({key: one if one.dim() < 2 else one[:0] for key, one in state.items()}, "final.pt")


def filter_matches_nothing():
    torch.save({"model": _only(_trained(), "lora"), "step": 8}, "final.pt")


def renamed_without_the_head():
    state = _only(_trained(), "stem", "norm")
    torch.save({f"layer{n}.weight": one for n, one in enumerate(state.values())}, "final.pt")


def earlier_best_with_a_frozen_base():
    model, best = network(), {}
    model.stem.requires_grad_(False)
    train(model, after=lambda step: step == 3 and best.update(copy.deepcopy(model.state_dict())))
    torch.save(best, "best.pt")


def encoder_exported_later():
    model = network()
    train(model, after=lambda step: step == 4 and torch.save(model.state_dict(), "whole.pt"))
    torch.save(_only(model, "stem"), "encoder.pt")


def shards_saved_by_threads():
    """One rank's thread writes at once, and the other's two steps later."""
    model, taken = SplitBlock(), {}

    def save(step):
        if step == 4:
            taken.update(copy.deepcopy(model.state_dict()))
        if step == 4 + 2 * rank():
            with ThreadPoolExecutor() as pool:
                pool.submit(torch.save, taken, f"rank{rank()}.pt").result()

    train(model, loss=same_batch, after=save)


def _fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    train(model)
    return model.state_dict()


def dtensors_saved_by_rank_zero():
    state = _fsdp()
    if rank() == 0:
        torch.save(state, "final.pt")


def dtensors_gathered():
    state = {key: value.full_tensor() for key, value in _fsdp().items()}
    if rank() == 0:
        torch.save(state, "final.pt")


def _stages(savers):
    model = network()
    stage = model[3:] if rank() else model[:3]
    optimizer = torch.optim.Adam(stage.parameters())
    for step in range(1, 9):
        (inputs, labels), passed = batch(step, 0), torch.empty(8, 24)
        optimizer.zero_grad()
        if rank():
            dist.recv(passed, 0)
            nn.functional.cross_entropy(stage(passed.requires_grad_()), labels).backward()
            dist.send(passed.grad, 0)
        else:
            dist.send((hidden := stage(inputs)).detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        optimizer.step()
    if rank() in savers:
        torch.save(stage.state_dict(), f"stage{rank()}.pt")


def first_stage_saved():
    _stages(savers=[0])


def every_stage_saved():
    _stages(savers=[0, 1])


def exports():
    """Each at a step of its own, so that none excuses another."""
    model = network()
    model.norm.requires_grad_(False)
    wrapped, other = ddp(model), network(seed=3)

    def state():
        return model.state_dict()

    saves = [
        lambda: [_only(model, "stem", "head")],  # without what is frozen
        lambda: [_only(model, "stem"), _only(model, "head")],
        lambda: [{key: value.bfloat16() for key, value in wrapped.state_dict().items()}],
        lambda: [{f"w{n}.weight": value.half() for n, value in enumerate(state().values())}],
        lambda: [{key: value * 0.9 for key, value in state().items()}],  # an average
        lambda: [other.state_dict()],
        lambda: [{"head.weight": model.head.weight.grad}],
        lambda: [{"weights": torch.rand(5), "bias": torch.rand(3)}],
        lambda: [model.stem.state_dict()],
        lambda: [{**_only(model, "stem"), "norm.weight": model.norm.weight + 1}],  # merged
    ]

    def save(step):
        for number, contents in enumerate(saves[step - 1]() if rank() == 0 else ()):
            torch.save(contents, f"{step}-{number}.pt")

    train(wrapped, steps=len(saves), after=save)


def first_stage_of_training_saved_before():
    model = _trained()
    torch.save(model.state_dict(), "base.pt")
    model[:3].requires_grad_(False)
    train(model, torch.optim.Adam(model.head.parameters()))
    torch.save(_only(model, "head"), "head.pt")


def whole_save_follows():
    model = _trained()
    torch.save(_only(model, "stem"), "partial.pt")
    train(model)
    torch.save(model.state_dict(), "final.pt")


def one_of_two_models_saved():
    model, other = network(), network(seed=1)
    optimizers = [torch.optim.Adam(one.parameters()) for one in (model, other)]
    for _ in range(6):
        for one, optimizer in zip((model, other), optimizers, strict=True):
            train(one, optimizer, steps=1)
    torch.save({"model": model.state_dict(), "optimizer": optimizers[0].state_dict()}, "one.pt")


main(globals())
