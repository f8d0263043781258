"""A step's loss is that of the backward passes which its update came from."""

import json

import pytest

PRELUDE = """
import json, torch
torch.manual_seed(0)
model, other = torch.nn.Linear(8, 2), torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

def loss_of(net):
    return net(torch.randn(4, 8)).square().mean()

def backward(net=model, weight=1):
    (loss := weight * loss_of(net)).backward()
    return loss.item()

class Fails(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 1 / 0)
"""

# Each is one step, and returns its loss and the number of its passes.
KINDS = """
def plain():
    return backward(), 1

def accumulated():
    return backward() + backward() + backward(), 3

def cleared():
    backward()
    optimizer.zero_grad()
    return backward(), 1

def zeroed():
    backward(), backward()
    model.zero_grad(set_to_none=False)
    return backward() + backward(), 2

def zeroed_through_data():
    backward()
    for parameter in model.parameters():
        parameter.grad.data.zero_()
    return backward(), 1

def skipped_for_a_nan():
    backward(weight=torch.nan)
    optimizer.zero_grad()
    return backward(), 1

def raised():
    try:
        Fails.apply(loss_of(model)).backward()
    except ZeroDivisionError:
        optimizer.zero_grad()
    return backward(), 1

def another_model_first():
    backward(other)
    return backward(), 1

def another_model_last():
    loss = backward()
    backward(other)
    return loss, 1

def clipped_between():
    loss = backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    return loss + backward(), 2

def one_parameter_each():
    (loss := model.bias.square().sum()).backward()
    (second := model.weight.square().sum()).backward()
    return loss.item() + second.item(), 2

def gathered_by_hand():
    sums, loss = [torch.zeros_like(p) for p in model.parameters()], 0
    for _ in range(2):
        optimizer.zero_grad()
        loss += backward()
        sums = [total + p.grad for total, p in zip(sums, model.parameters())]
    for total, parameter in zip(sums, model.parameters()):
        parameter.grad = total
    return loss, 2

def in_two_parts():
    hidden = model(torch.randn(4, 8))
    (loss := (cut := hidden.detach().requires_grad_()).square().mean()).backward()
    hidden.backward(cut.grad)
    return loss.item(), 2

def from_autograd_grad():
    gradients = torch.autograd.grad(loss := loss_of(model), model.parameters())
    for parameter, gradient in zip(model.parameters(), gradients):
        parameter.grad = gradient
    return loss.item(), 1

# Each comes after steps of one pass and of several, from which the probe learns where to look.
rare = [
    cleared, zeroed, skipped_for_a_nan, raised, another_model_first, clipped_between,
    one_parameter_each, gathered_by_hand, in_two_parts, from_autograd_grad,
]
kinds = [kind for one in rare for kind in (plain, one, accumulated, one, one)]
kinds += [plain, another_model_last, another_model_last, zeroed_through_data, zeroed_through_data]
told = []
for kind in kinds:
    optimizer.zero_grad()
    told.append([kind.__name__, *kind()])
    optimizer.step()
print("told", json.dumps(told))
"""


def told(run):
    return json.loads(run.outputs[0].partition("told ")[2].splitlines()[0])


def test_only_the_passes_that_were_applied_count(scripts, record):
    run = record(scripts.write(PRELUDE, KINDS))

    recorded = [
        (name, step.loss, 1 if step.backwards is None else step.backwards)
        for (name, *_), step in zip(told(run), run.events("step"), strict=True)
    ]
    assert recorded == [(name, pytest.approx(loss), passes) for name, loss, passes in told(run)]


def test_optimizers_that_step_together_each_have_their_own_loss(scripts, record):
    loop = """
        second, told = torch.optim.SGD(other.parameters(), 0.01), []
        for _ in range(3):
            optimizer.zero_grad(), second.zero_grad()
            told.append([backward(other, 10), backward()])
            optimizer.step(), second.step()
        print("told", json.dumps(told))
    """
    run = record(scripts.write(PRELUDE, loop))

    assert [step.losses for step in run.events("step")] == [
        pytest.approx({0: own, 1: others}) for others, own in told(run)
    ]
    assert [step.loss for step in run.events("step")] == [own for _, own in told(run)]


def test_gradients_that_are_cleared_before_the_update_are_marked(scripts, record):
    loop = """
        for weight, to_none in ((1, None), (0, None), (1, True), (1, False)):
            optimizer.zero_grad()
            backward(weight=weight)
            if to_none is not None:
                optimizer.zero_grad(set_to_none=to_none)
            optimizer.step()
    """
    steps = record(scripts.write(PRELUDE, loop)).events("step")

    assert [step.cleared for step in steps] == [False, False, True, True]
    assert all(step.loss is not None for step in steps)
