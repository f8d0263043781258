"""Faults that come once a run counts as long, which here it does from step 16."""

import math
import sys

import torch
import torch.distributed as dist
from loop import SplitBlock, batch, ddp, loss_of, main, network, rank, same_batch, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, FAULT = 130, 41


def at_the_fault(action, on=1):
    return lambda step: action() if (step, rank()) == (FAULT, on) else None


def gradient_changed():
    model = network()
    train(ddp(model), steps=STEPS, before=at_the_fault(lambda: model.head.bias.grad.add_(1)))


def weight_changed():
    model = network()
    train(ddp(model), steps=STEPS, before=at_the_fault(lambda: model.stem.weight.data.add_(1)))


def loaded_on_one_rank():
    model, other = network(), network(1).state_dict()
    train(ddp(model), steps=STEPS, after=at_the_fault(lambda: model.load_state_dict(other)))


def two_ranks_in_turn():
    model = network()

    def before(step):
        if (step, rank()) in ((FAULT, 1), (FAULT + 40, 3)):
            model.stem.weight.data.add_(rank())

    train(ddp(model), steps=STEPS, before=before)


def mended_by_broadcast():
    model = network()

    def before(step):
        at_the_fault(lambda: model.stem.weight.data.add_(1))(step)
        if step == FAULT + 2:
            dist.broadcast(model.stem.weight.data, 0)

    train(ddp(model), steps=STEPS, before=before)


def hybrid_shard_changed():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(network(), mesh=mesh)
    change = at_the_fault(lambda: model.stem.weight.data.to_local().add_(1))
    train(model, steps=STEPS, before=change)


def tensor_parallel_norm_changed():
    model = SplitBlock()
    change = at_the_fault(lambda: model.norm.weight.data.add_(1))
    train(model, steps=STEPS, loss=same_batch, before=change)


def gradient_not_finite():
    model = network()
    train(model, steps=STEPS, before=at_the_fault(lambda: model.norm.bias.grad.fill_(math.nan), 0))


def labels_masked():
    train(network(), steps=STEPS, loss=lambda model, step: loss_of(model, step) * (step < FAULT))


def stem_cut_off(is_cut=lambda step: step >= FAULT):
    def loss(model, step):
        inputs, labels = batch(step)
        hidden = model.stem(inputs)
        output = model[1:](hidden.detach() if is_cut(step) else hidden)
        return torch.nn.functional.cross_entropy(output, labels)

    train(network(), steps=4 * STEPS + 1, loss=loss)


def stem_learns_at_odd_steps():
    stem_cut_off(lambda step: step % 2 == 0)


if __name__ == "__main__":
    (length,) = (one for name, one in sys.modules.items() if name.endswith("budget.length"))
    length.LONG_STEPS, length.LONG_BYTES, length.NEW_ROWS_STEPS = 16, 0, 0
    main(globals())
