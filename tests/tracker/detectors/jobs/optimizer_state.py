"""Optimizers whose state diverges between replicas, and ones whose state rightly differs."""

import copy

import torch
import torch.distributed as dist
from loop import average, ddp, loss_of, main, network, rank, train
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer


def averaging(model, optimizer=None):
    """A guard against drift, within the optimizer's step."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    optimizer.register_step_post_hook(lambda *_: average(model.parameters()))
    return optimizer


def reset_on_one_rank():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def after(step):
        if (step, rank()) == (36, 1):
            optimizer.state.clear()

    train(ddp(model), optimizer, steps=44, after=after)


def one_moment_cleared():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def after(step):
        if (step, rank()) == (33, 1):
            optimizer.state[model.stem.weight]["exp_avg"].zero_()

    train(ddp(model), optimizer, steps=40, after=after)


def loaded_on_rank_zero():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for parameter in model.parameters() if rank() == 0 else ():
        moments = {key: torch.ones_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(9.0), **moments}
    train(ddp(model), optimizer)


def one_gradient_scaled_and_weights_broadcast():
    """The largest parameter is not among those that are read at every step."""
    model = network()

    def before(step):
        if (step, rank()) == (34, 1):
            model.stem.weight.grad *= 2

    def broadcast(*_):
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), 0)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, foreach=True)
    optimizer.register_step_post_hook(broadcast)
    train(ddp(model), optimizer, steps=42, before=before)


class Counting(torch.optim.Optimizer):
    """Keeps its count as a plain number."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["step"] = state.get("step", 0) + 1
            parameter -= 0.1 / state["step"] * parameter.grad


def count_rewound():
    model = network()
    optimizer = averaging(model, Counting(model.parameters()))

    def after(step):
        if (step, rank()) == (4, 0):
            optimizer.state[model.head.weight]["step"] = 0

    train(ddp(model), optimizer, after=after)


def weights_drift_and_state_follows():
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1)

    def after(step):
        if (step, rank()) == (3, 1):
            model.stem.weight.data += 1

    train(ddp(model), optimizer, steps=12, after=after)


def local_steps():
    model = network()
    train(model, averaging(model), steps=12)


def zero_redundancy():
    model = network()
    train(ddp(model), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


class Sharded(torch.optim.Optimizer):
    """Has three sorts of state that differ by design, beside one that does not."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for place, parameter in enumerate(self.param_groups[0]["params"]):
            state, gradient = self.state[parameter], parameter.grad
            for key in ("momentum", "preconditioner", "error_feedback"):
                state.setdefault(key, torch.ones_like(parameter))
            state["momentum"].lerp_(gradient, 0.1)
            state["slice"] = gradient.chunk(2)[rank()] + state.get("slice", 0)
            state["error_feedback"] += gradient * rank() + 1
            if place % 2 == rank():
                state["preconditioner"] += gradient**2
                parameter -= 0.1 * state["momentum"] / state["preconditioner"]
            dist.broadcast(parameter.detach(), place % 2)


def sharded_by_hand():
    model = network()
    train(ddp(model), Sharded(model.parameters()))


def with_masters(seed):
    """The groups put them out of order, and the model keeps no gradient."""
    model = network().bfloat16()
    copies = copy.deepcopy(model).float()
    torch.manual_seed(seed)
    copies.head.weight.data += torch.randn_like(copies.head.weight) / 99
    masters = {name: own.detach().requires_grad_() for name, own in copies.named_parameters()}
    del copies
    groups = [[own for name, own in masters.items() if word in name] for word in ("bias", "weight")]
    optimizer = torch.optim.SGD([{"params": group} for group in groups], lr=0.1)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    wrapped = ddp(model)
    for step in range(1, 7):
        loss_of(wrapped, step).backward()
        for name, parameter in model.named_parameters():
            masters[name].grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        for name, parameter in model.named_parameters():
            parameter.data.copy_(masters[name])


def flat_master_copied_early():
    model = network(seed=rank()).bfloat16()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    flat = nn.utils.parameters_to_vector(model.parameters()).detach().float().requires_grad_()

    def before(step):
        flat.grad = torch.cat([one.grad.float().flatten() for one in model.parameters()])
        model.zero_grad()

    train(ddp(model), torch.optim.Adam([flat]), before=before)


def each_updates_its_own_parameters(broadcasts=True):
    model = network()
    owners = {parameter: place % 2 for place, parameter in enumerate(model.parameters())}

    def before(step):
        for parameter, owner in owners.items():
            parameter.grad = parameter.grad if owner == rank() else None

    def after(step):
        for parameter, owner in owners.items() if broadcasts else ():
            dist.broadcast(parameter.detach(), owner)

    train(ddp(model), before=before, after=after)


def own_parameters_never_broadcast():
    each_updates_its_own_parameters(broadcasts=False)


def reset_late():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def before(step):
        if step == 1030 and rank():
            optimizer.state.clear()

    train(ddp(model), optimizer, steps=1090, before=before)


def masters_differ():
    with_masters(seed=rank())


if __name__ == "__main__":
    main(globals())
