"""A small model that tags tokens, and its global batches: what several strategies all train.

Run as a script, it is their reference: one process, in float32.
"""

import torch
import witness
from torch import nn

WORDS, WIDTH, BATCH = 23, 14, 16
MAX_NORM = 0.74  # some steps reach it, and some do not


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # Odd sizes, so that partitions are padded, and end in the middle of a row.
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 37)
        self.down = nn.Linear(37, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(nn.functional.gelu(self.up(self.norm(hidden))))


class Tagger(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.2)

    def forward(self, tokens):
        return self.head(self.blocks(self.words(tokens)))


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def batches(step, rank=0, ranks=1, parts=1):
    """A rank's micro-batches of tokens and labels."""
    tokens = torch.randint(WORDS, (BATCH, 6), generator=torch.Generator().manual_seed(step))
    return [(own, (3 * own + 1) % WORDS) for own in tokens.chunk(ranks)[rank].chunk(parts)]


def groups(model):
    """Weight decay is for matrices alone."""
    own = [(name, one) for name, one in model.named_parameters() if one.requires_grad]
    plain = [one for name, one in own if "norm" in name or "bias" in name]
    decayed = [one for name, one in own if not ("norm" in name or "bias" in name)]
    return [{"params": decayed, "weight_decay": 0.1}, {"params": plain, "weight_decay": 0.0}]


class Halved(torch.autograd.Function):
    """Loses half of the gradient's terms, as a missing all-reduce does."""

    @staticmethod
    def forward(context, values):
        return values.view_as(values)

    @staticmethod
    def backward(context, gradient):
        return gradient * (torch.arange(gradient.shape[-1]) % 2)


def plant(fault, model, step):
    """The faults that are in the model, and so the same under any strategy."""
    if step != witness.FAULT_STEP:
        return
    if fault == "forward":
        model.blocks[1].norm.eps = 0.5
    elif fault == "backward":
        model.blocks[0].down.register_forward_pre_hook(lambda _, inputs: Halved.apply(*inputs))


if __name__ == "__main__":
    options = witness.options(frozen=0, grouped=1)
    model = Tagger()
    model.blocks[0].down.requires_grad_(not options.frozen)
    optimizer = torch.optim.AdamW(groups(model) if options.grouped else model.parameters(), 0.003)
    for step in range(1, witness.STEPS + 1):
        ((tokens, labels),) = batches(step)
        loss_of(model(tokens), labels).backward()
        print(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
        optimizer.step()
        optimizer.zero_grad()
