"""Learning rates that are zero, rightly and wrongly."""

import torch
from loop import main, network, train
from torch.optim import lr_scheduler


def _scheduled(make, steps=40, calls=1):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = make(optimizer)
    train(model, optimizer, steps, after=lambda step: [schedule.step() for _ in range(calls)])


def _warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda done: min(1, done / 5))


def stepped_for_each_micro_batch():
    _scheduled(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 40), calls=4)


def warm_up_never_stepped():
    _scheduled(_warm_up, calls=0)


def decay_of_epochs_at_each_step():
    _scheduled(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.2))


def decay_ends_a_little_early():
    _scheduled(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 37))


def warm_up_by_epochs():
    _scheduled(lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda done: done // 25))


class OwnRate(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.0})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.01 * parameter.grad.sign()


def optimizer_with_its_own_rate():
    model = network()
    train(model, OwnRate(model.parameters()), 40)


def one_of_two_optimizers_at_zero():
    model = network()
    still = torch.optim.SGD(model.stem.parameters(), lr=0.0)
    moving = torch.optim.SGD([*model.norm.parameters(), *model.head.parameters()], lr=0.1)
    train(model, moving, 40, before=lambda step: (still.step(), still.zero_grad()))


if __name__ == "__main__":
    main(globals())
