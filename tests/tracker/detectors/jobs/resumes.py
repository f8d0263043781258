"""Jobs that stop after step 6 and go on with new objects: exactly, or with something lost."""

import copy
import os
from collections import OrderedDict
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import CLASSES, FEATURES, SplitBlock, ddp, loss_of, main, rank, same_batch, train
from torch import nn
from torch.utils import data

SAVED_AFTER = 6


def model_of(last="head"):
    layers = [("stem", nn.Linear(FEATURES, 12)), ("norm", nn.BatchNorm1d(12))]
    layers += [("left", nn.Linear(12, 12)), ("act", nn.Tanh()), ("right", nn.Linear(12, 12))]
    return nn.Sequential(OrderedDict([*layers, (last, nn.Linear(12, CLASSES))]))


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), **{"lr": 0.01} | options)


def save(model, optimizer):
    if rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    if dist.is_initialized():
        dist.barrier()


def load(model, optimizer):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def _wrapped(model):
    return ddp(model) if dist.is_initialized() else model


def _later_loss(model, step):
    return loss_of(model, step + SAVED_AFTER)


def _resume(save=save, load=load, then=None, second=model_of, optimizer_of=adam):
    """With PART, only that half of it runs."""
    torch.manual_seed(0)
    if os.environ.get("PART") != "second":
        model = model_of()
        save(model, train(_wrapped(model), adam(model), SAVED_AFTER))
    if os.environ.get("PART") != "first":
        torch.manual_seed(1)
        model = second()
        wrapped, optimizer = _wrapped(model), optimizer_of(model)
        load(model, optimizer)
        if then:
            with torch.no_grad():
                then(model, optimizer)
        train(wrapped, optimizer, 4, _later_loss)


def exact():
    _resume()


def head_initialised_again():
    _resume(then=lambda model, _: model.head.reset_parameters())


def weights_through_half():
    _resume(then=lambda model, _: model.stem.half().float())


def saved_in_half():
    _resume(save=lambda model, optimizer: save(copy.deepcopy(model).bfloat16(), optimizer))


def renamed_layer_dropped():
    def lenient(model, optimizer):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])

    _resume(load=lenient, second=lambda: model_of(last="classifier"))


def average_loaded_as_the_model():
    def with_average(model, optimizer):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        average = {name: value.detach() * 0.9 for name, value in model.named_parameters()}
        torch.save(state | {"ema": model.state_dict() | average}, "last.pt")

    _resume(with_average, then=lambda model, _: model.load_state_dict(torch.load("last.pt")["ema"]))


def buffers_left_out():
    def parameters_only(model, optimizer):
        state = {"model": dict(model.named_parameters()), "optimizer": optimizer.state_dict()}
        torch.save(state, "last.pt")

    def lenient(model, optimizer):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"], strict=False)
        optimizer.load_state_dict(saved["optimizer"])

    _resume(parameters_only, lenient)


def _each_state(change):
    return lambda _, optimizer: [change(state) for state in optimizer.state.values()]


def moments_cast():
    _resume(then=_each_state(lambda state: state["exp_avg"].copy_(state["exp_avg"].bfloat16())))


def count_lost():
    _resume(then=_each_state(lambda state: state["step"].zero_()))


def state_of_the_head_dropped():
    _resume(then=lambda model, optimizer: optimizer.state.pop(model.head.weight))


def _reordered(model):
    layers = (model.stem, model.norm, model.right, model.left, model.head)
    return torch.optim.Adam([p for layer in layers for p in layer.parameters()], lr=0.01)


def parameters_in_another_order():
    _resume(optimizer_of=_reordered)


def another_order_mapped_by_the_script():
    def swap(model, optimizer):
        for a, b in zip(model.left.parameters(), model.right.parameters(), strict=True):
            optimizer.state[a], optimizer.state[b] = optimizer.state[b], optimizer.state[a]

    _resume(optimizer_of=_reordered, then=swap)


def _save_apart(model, optimizer):
    torch.save(model.state_dict(), "model.pt")
    torch.save(optimizer.state_dict(), "optimizer.pt")


def _load_weights(model, optimizer):
    model.load_state_dict(torch.load("model.pt"))


def optimizer_file_never_read():
    _resume(_save_apart, _load_weights)


def two_files():
    _resume(
        _save_apart, _load_weights, lambda _, one: one.load_state_dict(torch.load("optimizer.pt"))
    )


def new_stage_with_another_optimizer():
    _resume(
        load=lambda model, _: model.load_state_dict(torch.load("last.pt")["model"]),
        optimizer_of=lambda model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
    )


def new_stage_from_an_export():
    def both(model, optimizer):
        save(model, optimizer)
        torch.save(model.state_dict(), "model.pt")

    _resume(both, _load_weights)


def clamped_before_each_step():
    def clamped(model, step):
        model.head.weight.data.clamp_(-0.1, 0.1)
        return loss_of(model, step)

    model = model_of()
    save(model, train(model, adam(model), SAVED_AFTER, clamped))
    model = model_of()
    load(model, optimizer := adam(model))
    train(model, optimizer, 4, clamped)


def best_loaded_to_evaluate():
    model = model_of()
    model.stem.requires_grad_(False)
    optimizer = train(model, adam(model), SAVED_AFTER)
    save(model, optimizer)
    train(model, optimizer, 3)
    latest = copy.deepcopy(model.state_dict())
    model.load_state_dict(torch.load("last.pt")["model"])
    model.load_state_dict(latest)
    train(model, optimizer, 3)
    model.load_state_dict(torch.load("last.pt")["model"])


def _masters(are_saved):
    for is_resume in (False, True):
        model = model_of().bfloat16()
        saved = torch.load("last.pt") if is_resume else {}
        if is_resume:
            model.load_state_dict(saved["model"])
        masters = {
            name: p.detach().float().requires_grad_() for name, p in model.named_parameters()
        }
        optimizer = torch.optim.Adam(masters.values(), lr=0.01)
        if is_resume:
            optimizer.load_state_dict(saved["optimizer"])
            for name, values in saved.get("masters", {}).items():
                masters[name].data.copy_(values)
        pairs = list(zip(model.parameters(), masters.values(), strict=True))
        for step in range(SAVED_AFTER):
            model.zero_grad()
            loss_of(lambda x, model=model: model(x.bfloat16()), step).backward()
            for half, master in pairs:
                master.grad = half.grad.float()
            optimizer.step()
            for half, master in pairs:
                half.data.copy_(master)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | ({"masters": masters} if are_saved else {}), "last.pt")


def masters_rebuilt():
    _masters(are_saved=False)


def masters_saved():
    _masters(are_saved=True)


def _two_models(restored):
    for is_resume in (False, True):
        models = [model_of(), model_of("score")]
        optimizers = list(map(adam, models))
        parts = dict(zip("abcd", (*models, *optimizers), strict=True))
        saved = torch.load("last.pt") if is_resume else {}
        for name in restored * is_resume:
            parts[name].load_state_dict(saved[name])
        for step in range(3):
            for model, optimizer in zip(models, optimizers, strict=True):
                train(model, optimizer, 1, lambda model, _, step=step: loss_of(model, step))
        torch.save({name: part.state_dict() for name, part in parts.items()}, "last.pt")


def second_optimizer_forgotten():
    _two_models("abc")


def both_optimizers_restored():
    _two_models("abcd")


def _sharded(restores_optimizer):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as dicts
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class State:
        def __init__(self):
            torch.manual_seed(torch.initial_seed() + 1)
            self.model = fully_shard(model_of(), mesh=mesh)
            self.optimizer = adam(self.model)

        def state_dict(self):
            weights, moments = dicts.get_state_dict(self.model, self.optimizer)
            return {"model": weights, "optimizer": moments}

        def load_state_dict(self, saved):
            dicts.set_model_state_dict(self.model, saved["model"])
            if not restores_optimizer:
                self.optimizer.state.clear()

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    state, group = State(), dist.new_group()
    train(state.model, state.optimizer, SAVED_AFTER)
    writing = dcp.async_save({"app": state}, checkpoint_id="last", process_group=group)
    train(state.model, state.optimizer, 2)
    writing.result()
    dcp.load({"app": (state := State())}, checkpoint_id="last")
    train(state.model, state.optimizer, 4, _later_loss)


def sharded_and_exact():
    _sharded(restores_optimizer=True)


def sharded_state_cleared():
    _sharded(restores_optimizer=False)


def _own_shards(path):
    for is_resume in (False, True):
        model = SplitBlock()
        optimizer = adam(model)
        if is_resume:
            saved = torch.load(path)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
        train(model, optimizer, SAVED_AFTER, same_batch)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"rank{rank()}.pt")
        dist.barrier()


def each_rank_loads_its_shard():
    _own_shards(f"rank{rank()}.pt")


def every_rank_loads_the_first_shard():
    _own_shards("rank0.pt")


def _samples(batches):
    count = batches * 4 * (dist.get_world_size() if dist.is_initialized() else 1)
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(3))
    return data.TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))


def _on_data(first, second, steps=8):
    """Each gives the batches of one half."""
    torch.manual_seed(0)
    for part, batches, count in (("first", first, SAVED_AFTER), ("second", second, steps)):
        if os.environ.get("PART", part) != part:
            continue
        model = model_of()
        wrapped, optimizer = _wrapped(model), adam(model)
        if part == "second":
            load(model, optimizer)
        for inputs, labels in islice(batches(), count):
            optimizer.zero_grad()
            F.cross_entropy(wrapped(inputs), labels).backward()
            optimizer.step()
        save(model, optimizer)


def _from_batch(start, batches=20, **options):
    return lambda: islice(data.DataLoader(_samples(batches), 4, **options), start, None)


def too_few_batches_skipped():
    _on_data(_from_batch(0), _from_batch(3))


def too_many_batches_skipped():
    _on_data(_from_batch(0), _from_batch(12))


def batches_skipped_by_drawing():
    _on_data(_from_batch(0), _from_batch(SAVED_AFTER))


def batches_skipped_by_the_sampler():
    _on_data(_from_batch(0), _from_batch(0, sampler=range(4 * SAVED_AFTER, 80)), steps=14)


def at_the_end_of_an_unshuffled_epoch():
    _on_data(_from_batch(0, SAVED_AFTER), _from_batch(0, SAVED_AFTER))


def epoch_begun_again_in_a_new_order():
    _on_data(_from_batch(0, 10, shuffle=True), _from_batch(0, 10, shuffle=True))


def skipped_in_a_new_order():
    _on_data(_from_batch(0, shuffle=True), _from_batch(SAVED_AFTER, shuffle=True))


def skipped_in_the_same_order():
    def from_batch(start):
        return _from_batch(start, shuffle=True, generator=torch.Generator().manual_seed(5))

    _on_data(from_batch(0), from_batch(SAVED_AFTER))


class _Stream(data.IterableDataset):
    def __iter__(self):
        return iter(_samples(100))


def stream_begun_again():
    _on_data(*[lambda: data.DataLoader(_Stream(), 4)] * 2, steps=SAVED_AFTER)


def _epochs(*numbers):
    def batches():
        samples = _samples(3)
        sampler = data.DistributedSampler(samples)
        for number in numbers:
            sampler.set_epoch(number)
            yield from data.DataLoader(samples, 4, sampler=sampler)

    return batches


def epochs_counted_from_zero_again():
    _on_data(_epochs(0, 1), _epochs(0, 1, 2))


def epochs_counted_on():
    _on_data(_epochs(0, 1), _epochs(2, 3, 4))


def rolled_back_past_bad_batches():
    model = model_of()
    optimizer = adam(model)
    for step, (inputs, labels) in enumerate(_from_batch(0)(), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if step == SAVED_AFTER:
            save(model, optimizer)
        if step == 10:
            load(model, optimizer)


def new_stage_on_other_data():
    torch.manual_seed(0)
    for size in (24, 32):
        model = model_of()
        optimizer = adam(model)
        if size == 32:
            model.load_state_dict(torch.load("last.pt")["model"])
        samples = data.TensorDataset(torch.randn(size, FEATURES), torch.randint(CLASSES, (size,)))
        for x, y in data.DataLoader(samples, batch_size=4):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        save(model, optimizer)


main(globals())
