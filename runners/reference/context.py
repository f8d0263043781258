"""Causal attention over a sequence of which each rank has a consecutive part."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .collectives import Collectives, Exchange


@dataclass
class ParallelAttention:
    """This rank's queries attend to the keys and values of all ranks."""

    ranks: Collectives
    first: int  # the position of this rank's first token

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = torch.stack([key, value])
        key, value = Exchange.apply(own, self.ranks.all_gather, self.ranks.reduce_scatter)
        mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(self.first)
        return F.scaled_dot_product_attention(query, key, value, mask)
