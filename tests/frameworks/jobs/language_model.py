"""A language model with a tied embedding, its weights and its batches, in OneFlow or in torch.

Run as a script, it trains in one process, with whichever of the two the environment has.
"""

import numpy as np
from witness import STEPS, options

try:
    import oneflow as library
except ImportError:
    import torch as library

nn = library.nn
VOCABULARY, WIDTH, HIDDEN, BATCH, LENGTH = 20, 8, 13, 8, 4
given = options(strategy="ddp", clip=0.5, dropout=0.0)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        return nn.functional.dropout(self.norm(self.words(tokens)), given.dropout)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Embeddings()
        self.block = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH))
        self.decoder = nn.Linear(WIDTH, VOCABULARY)
        self.decoder.weight = self.embed.words.weight
        generator = np.random.default_rng(0)
        with library.no_grad():
            for parameter in self.parameters():
                values = generator.normal(0, 0.3, tuple(parameter.shape)).astype("float32")
                parameter.copy_(library.tensor(values))

    def forward(self, tokens, send=lambda hidden: hidden):
        return self.decoder(send(self.block(self.embed(tokens))))


def batch(step, rank=0, ranks=1):
    tokens = np.random.default_rng(step).integers(VOCABULARY, size=(ranks, BATCH // ranks, LENGTH))
    return library.tensor(tokens[rank]), library.tensor((3 * tokens[rank] + 1).ravel() % VOCABULARY)


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets)


def optimizer_for(parameters):
    optimizer = library.optim.AdamW(parameters, lr=0.01, weight_decay=0.01)
    return optimizer, library.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


if __name__ == "__main__":
    model = LanguageModel()
    optimizer, scheduler = optimizer_for(model.parameters())
    for step in range(1, STEPS + 1):
        tokens, targets = batch(step)
        loss_of(model(tokens), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), given.clip)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
