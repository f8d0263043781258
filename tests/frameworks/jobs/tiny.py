"""A small classifier and its batches, for frameworks that take any torch model."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        # Odd sizes, so that partitions are padded.
        self.blocks = nn.Sequential(nn.Linear(9, 15), nn.LayerNorm(15), nn.Tanh())
        self.head = nn.Linear(15, 3)

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.head(self.blocks(inputs)).float(), labels)


def batch(rank, number, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 * rank + number)
    inputs = torch.randn(8, 9, generator=generator)
    return inputs.to(dtype), inputs[:, :3].argmax(1)
