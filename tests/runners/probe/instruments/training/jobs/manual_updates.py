"""Loops with no optimizer. Each prints, as JSON, the loss and gradient norm of each update."""

import json
import os
import sys
import weakref

import torch
import torch.distributed as dist
from torch import nn

STEPS = 12
TOLD = {"losses": [], "grad_norms": []}
NAN_AT = int(os.environ.get("NAN_AT", 0))
DEVICE = os.environ.get("DEVICE", "cpu")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)


def loss_of(model, x=None):
    x = torch.randn(16, 6, device=DEVICE) if x is None else x
    if len(TOLD["losses"]) + 1 == NAN_AT:
        x = x * torch.nan
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def tell(loss, gradients):
    TOLD["losses"].append(loss.item())
    TOLD["grad_norms"].append(torch.cat([one.flatten() for one in gradients]).norm().item())


def train(update, model=None, weights=None, passes=1, before=None):
    model = model or network()
    weights = weights or list(model.parameters())
    for _ in range(STEPS):
        if before:
            before(model)
        total = 0
        for _ in range(passes):
            (loss := loss_of(model) / passes).backward()
            total += loss.detach()
        tell(total, [weight.grad for weight in weights])
        for weight in weights:
            update(weight)
    return weights


@torch.no_grad()
def subtract(weight):
    weight -= 0.05 * weight.grad
    weight.grad = None


def subtract_from_data(weight):
    weight.data -= 0.05 * weight.grad.data
    weight.grad.data.zero_()


def assign_data(weight):
    weight.data = weight.data - 0.05 * weight.grad
    weight.grad.zero_()


def in_place():
    return train(subtract)


def through_data():
    return train(subtract_from_data)


def assigned():
    return train(assign_data)


def accumulated():
    return train(subtract_from_data, passes=3)


def adversarial():
    def attack(model):
        loss_of(model, torch.randn(16, 6, device=DEVICE, requires_grad=True)).backward()
        model.zero_grad()

    return train(subtract, before=attack)


def bare():
    torch.manual_seed(0)
    w, b = (torch.randn(*shape, requires_grad=True) for shape in ((6, 1), (1,)))
    return train(subtract_from_data, lambda x: x @ w + b, [w, b])


def bare_head():
    backbone, w = network()[:2].requires_grad_(False), torch.randn(8, 1, requires_grad=True)
    return train(subtract, lambda x: backbone(x) @ w, [w])


def freed():
    """The last update is the last thing that happens to its weights."""
    model = network()
    train(subtract_from_data, model)
    copies = [one.detach().clone() for one in model.parameters()]
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None
    return copies


def autograd_grad():
    model = network()
    for _ in range(STEPS):
        gradients = torch.autograd.grad(loss := loss_of(model), model.parameters())
        tell(loss, gradients)
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.data.add_(gradient, alpha=-0.05)
    return model.parameters()


def loader():
    model = network()
    for x in torch.utils.data.DataLoader(torch.randn(4 * STEPS, 6), batch_size=4):
        model.zero_grad()
        (loss := loss_of(model, x.to(DEVICE))).backward()
        tell(loss, [weight.grad for weight in model.parameters()])
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.05)
    torch.save(model.state_dict(), "model.pt")
    return model.parameters()


def unused_optimizer():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return train(subtract, model, before=lambda _: optimizer.zero_grad())


def ddp():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(network())
    torch.manual_seed(dist.get_rank())

    drifts = dist.get_rank() == int(os.environ.get("DRIFTS", -1))
    bias = model.module[0].bias

    def update(weight):
        subtract(weight)
        if drifts and weight is bias and len(TOLD["losses"]) == 7:
            weight.data += 0.1

    weights = train(update, model)
    del model
    dist.barrier()
    return weights


def attack(model, x):
    for _ in range(STEPS):
        loss_of(model, x).backward()
        with torch.no_grad():
            x += 0.01 * x.grad.sign()
        x.grad = None


def no_updates():
    """Attacks and saliency maps, on each kind of model."""
    torch.manual_seed(0)
    w = torch.randn(6, 1, requires_grad=True)
    attack(lambda x: x @ w, torch.randn(16, 6, requires_grad=True))
    model = network()
    attack(model, torch.randn(16, 6, requires_grad=True))
    for _ in range(STEPS):
        model.zero_grad()
        model(x := torch.randn(1, 6, requires_grad=True)).sum().backward()
        torch.autograd.grad(model(x).sum(), x)
        model.load_state_dict({k: torch.randn_like(v) for k, v in model.state_dict().items()})
    attack(model.requires_grad_(False), nn.Parameter(torch.randn(16, 6)))
    table = nn.Embedding(99, 4, max_norm=0.5)
    for row in range(STEPS):
        table(torch.tensor([row])).sum().backward()
    return model.parameters()


def perturbed():
    """Sharpness-aware minimisation, which moves the weights by hand within an optimizer's step."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(STEPS):
        x = torch.randn(16, 6)
        loss_of(model, x).backward()
        shifts = [0.01 * weight.grad for weight in model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), shifts)
        optimizer.zero_grad()
        (loss := loss_of(model, x)).backward()
        tell(loss, [weight.grad for weight in model.parameters()])
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), shifts)
        optimizer.step()
        optimizer.zero_grad()
    return model.parameters()


def functional():
    w = torch.randn(6, 1)
    for _ in range(STEPS):
        w = w - 0.05 * torch.func.grad(lambda w: loss_of(lambda x: x @ w))(w)
    return [w]


TOLD["norms"] = sorted(weight.norm().item() for weight in globals()[sys.argv[1]]())
print("told", json.dumps(TOLD))
