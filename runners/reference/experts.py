"""A mixture of experts, in one process or with its experts on different ranks."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .collectives import Exchange
from .recipe import InvalidRecipe

EXPERTS, CHOSEN = 4, 2


class Experts(nn.ModuleDict):
    def forward(self, tokens: Tensor, numbers: Tensor) -> Tensor:
        """Each token through the expert of its number. They come sorted by that."""
        return torch.cat([expert(tokens[numbers == int(name)]) for name, expert in self.items()])


class Mixture(nn.Module):
    """A router sends each token to two experts, and weighs their outputs. No token is dropped."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.experts = Experts({str(number): _expert(width) for number in range(EXPERTS)})

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        weights, chosen = self.router(tokens).softmax(-1).topk(CHOSEN)
        numbers, order = chosen.flatten().sort(stable=True)
        outputs = self.experts(tokens[order // CHOSEN], numbers)[order.argsort()]
        return (weights.unsqueeze(-1) * outputs.unflatten(0, (-1, CHOSEN))).sum(1).view_as(x)


def _expert(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class ParallelExperts(Experts):
    """This rank's share of the experts. Tokens go to their expert's rank, and come back."""

    def __init__(self, whole: Experts) -> None:
        ranks = dist.get_world_size()
        if EXPERTS % ranks:
            raise InvalidRecipe(f"{EXPERTS} experts cannot be split evenly over {ranks} ranks.")
        own = torch.arange(EXPERTS).chunk(ranks)[dist.get_rank()].tolist()
        super().__init__({str(number): whole[str(number)] for number in own})

    def forward(self, tokens: Tensor, numbers: Tensor) -> Tensor:
        sent = (numbers // len(self)).bincount(minlength=dist.get_world_size())
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        dispatch = partial(_all_to_all, sent.tolist(), received.tolist())
        combine = partial(_all_to_all, received.tolist(), sent.tolist())
        numbers, order = dispatch(numbers).sort(stable=True)
        outputs = super().forward(Exchange.apply(tokens, dispatch, combine)[order], numbers)
        return Exchange.apply(outputs[order.argsort()], combine, dispatch)


def _all_to_all(sent: list[int], received: list[int], rows: Tensor) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
    return arrived
