"""A ViT, and a GPT with tied embeddings and perhaps experts. None knows how it will be split."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .datasets import CHARACTERS, CONTEXT, DIGITS, PATCHES, PIXELS
from .experts import Mixture
from .recipe import InvalidRecipe, Recipe

HEADS = 4
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Block(nn.Module):
    def __init__(self, width: int, causal: bool, has_experts: bool) -> None:
        super().__init__()
        self.head_width = width // HEADS
        self.attend: Attention = partial(F.scaled_dot_product_attention, is_causal=causal)
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        # Softmax cancels a key's bias, whose gradient would be nothing but rounding error.
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.moe = Mixture(width) if has_experts else None
        if not has_experts:
            self.up = nn.Linear(width, 4 * width)
            self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        x = x + self.mix(self.attend(query, key, value).transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + (self.moe(normed) if self.moe else self.down(F.gelu(self.up(normed))))


class Positioned(nn.Module):
    """An embedding, plus a learned vector for each position."""

    def __init__(self, tokens: nn.Module, length: int, width: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        self.first = 0  # the position of the first token that it is given

    def forward(self, x: Tensor) -> Tensor:
        return self.tokens(x) + self.positions.narrow(0, self.first, x.shape[1])


class Transformer(nn.Module):
    """A pipeline stage is this with some blocks deleted, and None for the ends that it lacks."""

    def __init__(self, recipe: Recipe, embed: Positioned, head: nn.Linear, causal: bool) -> None:
        super().__init__()
        self.autocast, self.causal = PRECISIONS[recipe.precision], causal
        self.embed: Positioned | None = embed
        has_experts = recipe.model == "moe"
        self.blocks = nn.ModuleDict(
            {
                str(number): Block(recipe.width, causal, has_experts)
                for number in range(recipe.depth)
            }
        )
        self.norm: nn.LayerNorm | None = nn.LayerNorm(recipe.width)
        self.head: nn.Linear | None = head

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, self.autocast, enabled=self.autocast is not None):
            if self.embed is not None:
                x = self.embed(x)
            for block in self.blocks.values():
                x = block(x)
            if self.norm is not None and self.head is not None:
                x = self.head(self.norm(x if self.causal else x.mean(1)))
        return x.float()


def vit(recipe: Recipe) -> Transformer:
    embed = Positioned(nn.Linear(PIXELS, recipe.width), PATCHES, recipe.width)
    return Transformer(recipe, embed, nn.Linear(recipe.width, DIGITS), causal=False)


def gpt(recipe: Recipe) -> Transformer:
    tokens = nn.Embedding(CHARACTERS, recipe.width)
    nn.init.normal_(tokens.weight, std=0.1)
    head = nn.Linear(recipe.width, CHARACTERS, bias=False)
    head.weight = tokens.weight
    return Transformer(recipe, Positioned(tokens, CONTEXT, recipe.width), head, causal=True)


MODELS = {"vit": vit, "gpt": gpt, "moe": gpt}


def build(recipe: Recipe) -> Transformer:
    """The whole model, the same in every process."""
    if recipe.width % HEADS:
        raise InvalidRecipe(f"the width must be a multiple of {HEADS}, the number of heads.")
    torch.manual_seed(recipe.seed)
    model = MODELS[recipe.model](recipe)
    if recipe.load:
        if not Path(recipe.load).is_file():
            raise InvalidRecipe(f"there is no file {recipe.load} to load.")
        model.load_state_dict(torch.load(recipe.load, weights_only=True))
    return model
