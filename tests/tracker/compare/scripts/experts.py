"""Two layers of four experts each, which ranks may share out among themselves.

Every rank of a group runs its own experts on the group's batch, and their outputs are summed.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

EXPERTS, WIDTH, HIDDEN = 4, 6, 10

parser = argparse.ArgumentParser()
parser.add_argument("--ep", type=int, default=1)
parser.add_argument("--held", default="list", help="or dict, stacked or transposed")
parser.add_argument("--dealt", action="store_true", help="rank r has experts r, r + ep, ...")
parser.add_argument("--copies", action="store_true", help="the experts begin alike")
parser.add_argument("--strided", action="store_true", help="replicas are on neighbouring ranks")
parser.add_argument("--fault")
options = parser.parse_args()

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
replicas = ranks // options.ep
place, replica = divmod(rank, replicas) if options.strided else divmod(rank, options.ep)[::-1]
across = alike = None
if ranks > 1:
    dist.init_process_group("gloo")
    grid = torch.arange(ranks)
    grid = grid.view(-1, replicas).T if options.strided else grid.view(replicas, -1)
    across, _ = dist.new_subgroups_by_enumeration(grid.tolist())
    alike, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
numbers = torch.arange(EXPERTS)
own = (numbers[place :: options.ep] if options.dealt else numbers.chunk(options.ep)[place]).tolist()


def summed(tensor, group):
    if group is not None:
        dist.all_reduce(tensor := tensor.clone(), group=group)
    return tensor


def gathered(part):
    """The sum over ranks, whose gradient goes to each part as it is."""
    return part + (summed(part.detach(), across) - part.detach())


def expert(layer, number):
    number = 0 if options.copies else number % len(own) if options.fault == "first" else number
    torch.manual_seed(10 * layer + number)
    up, down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias=False)
    nn.init.zeros_(up.bias)
    return nn.Sequential(up, nn.Tanh(), down)


class Stacked(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.turn = torch.t if options.held == "transposed" else torch.clone
        self.up = nn.Parameter(torch.stack([self.turn(one[0].weight.data) for one in experts]))
        self.bias = nn.Parameter(torch.stack([one[0].bias.data for one in experts]))
        self.down = nn.Parameter(torch.stack([self.turn(one[2].weight.data) for one in experts]))

    def __getitem__(self, at):
        up, down = self.turn(self.up[at]), self.turn(self.down[at])
        return lambda hidden: (hidden @ up.T + self.bias[at]).tanh() @ down.T


class Layer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(100 + layer)
        self.router = nn.Linear(WIDTH, EXPERTS)
        experts = [expert(layer, number) for number in own]
        if options.held == "dict":
            self.experts = nn.ModuleDict(zip(map(str, own), experts, strict=True))
        else:
            self.experts = nn.ModuleList(experts) if options.held == "list" else Stacked(experts)

    def forward(self, hidden):
        shared, weights = hidden.clone(), self.router(hidden).softmax(1)
        for tensor in (shared, weights):
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: summed(gradient, across))
        keys = map(str, own) if options.held == "dict" else range(len(own))
        parts = (
            weights[:, [n]] * self.experts[key](shared) for n, key in zip(own, keys, strict=True)
        )
        return hidden + gathered(sum(parts))


model = nn.Sequential(Layer(0), Layer(1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    inputs = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(step))
    inputs = inputs.chunk(replicas)[replica]
    (model(inputs) - inputs.flip(1)).square().mean().backward()
    for name, parameter in model.named_parameters():
        parameter.grad = summed(parameter.grad, alike) / replicas
        if options.fault == "averaged" and "experts" in name:  # as DDP would, over every rank
            parameter.grad = summed(parameter.grad, across) / options.ep
        if options.fault == "halved" and name.startswith("1.experts.0") and place == 1:
            parameter.grad /= 2
    optimizer.step()
    optimizer.zero_grad()
