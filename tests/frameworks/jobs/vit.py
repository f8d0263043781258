"""A tiny vision transformer in plain torch, and its batches."""

import torch
from torch import nn

WIDTH, HEADS, CLASSES, BATCH, TOKENS = 16, 2, 4, 8, 5


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.token = nn.Parameter(0.1 * torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(1, TOKENS, WIDTH))

    def forward(self, images):
        patches = self.project(images).flatten(2).transpose(1, 2)
        return torch.cat([self.token.expand(len(images), -1, -1), patches], 1) + self.positions


class Block(nn.Module):
    """`widen` and `narrow` make the first and the second linear layer of each pair."""

    def __init__(self, widen=nn.Linear, narrow=nn.Linear):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = widen(WIDTH, 3 * WIDTH), narrow(WIDTH, WIDTH)
        self.up, self.down = widen(WIDTH, 2 * WIDTH), narrow(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        heads = self.qkv(self.norm1(hidden)).unflatten(2, (-1, 3, WIDTH // HEADS))
        query, key, value = heads.permute(3, 0, 2, 1, 4).unbind()
        weights = (query @ key.transpose(2, 3) / (WIDTH // HEADS) ** 0.5).softmax(-1)
        hidden = hidden + self.out((weights @ value).transpose(1, 2).flatten(2))
        return hidden + self.down(nn.functional.gelu(self.up(self.norm2(hidden))))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.classify = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, hidden):
        return self.classify(self.norm(hidden[:, 0]))


class ViT(nn.Module):
    def __init__(self, *linear):
        super().__init__()
        self.patches = Patches()
        self.blocks = nn.Sequential(Block(*linear), Block(*linear))
        self.head = Head()

    def forward(self, images):
        return self.head(self.blocks(self.patches(images)))


def batch(step):
    images = torch.randn(BATCH, 3, 8, 8, generator=torch.Generator().manual_seed(step))
    return images, images[:, 0].flatten(1).unflatten(1, (CLASSES, -1)).sum(2).argmax(1)
