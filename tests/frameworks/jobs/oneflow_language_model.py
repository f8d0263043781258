"""A language model with a tied embedding, trained by OneFlow in eager mode.

--strategy ddp        local tensors under OneFlow's DistributedDataParallel
--strategy global     global tensors: the batch split in two and, with four ranks, a layer too
--strategy pipeline   two stages, each with a copy of the tied weight and an optimizer of its own
"""

import hashlib
from pathlib import Path

import after_master  # noqa: F401
import numpy as np
import oneflow as flow
from oneflow import nn
from witness import FAULT_RANK, FAULT_STEP, STEPS, options, report

VOCABULARY, WIDTH, HIDDEN, BATCH, LENGTH = 20, 8, 13, 8, 4
RANK, RANKS = flow.env.get_rank(), flow.env.get_world_size()
WHOLE, split = flow.sbp.broadcast, flow.sbp.split
FIRST, LAST = flow.placement("cpu", [0]), flow.placement("cpu", [RANKS - 1])
given = options(strategy="ddp")


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        return self.norm(self.words(tokens))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Embeddings()
        self.block = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH))
        self.decoder = nn.Linear(WIDTH, VOCABULARY)
        self.decoder.weight = self.embed.words.weight

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens))
        if given.strategy == "pipeline":
            hidden = hidden.to_global(LAST, WHOLE)
        return self.decoder(hidden)


def place(model):
    """Returns the parameters of each optimizer, and where the tokens and the targets go."""
    if given.strategy == "ddp":
        nn.parallel.DistributedDataParallel(model)
        return [model.parameters()], None, None
    if given.strategy == "global":
        grid = flow.placement("cpu", np.arange(RANKS).reshape(2, -1))
        model.to_global(grid, [WHOLE, WHOLE])
        if RANKS > 2:
            model.block[0].to_global(grid, [WHOLE, split(0)])
        return [model.parameters()], (grid, [split(0), WHOLE]), (grid, [split(0), WHOLE])
    model.to_global(FIRST, WHOLE)
    if given.fault != "misplaced":  # otherwise the embedding moves along with the decoder
        model.decoder.weight = nn.Parameter(model.decoder.weight.detach().clone())
    model.decoder.to_global(LAST, WHOLE)
    stages = [[*model.embed.parameters(), *model.block.parameters()], model.decoder.parameters()]
    return stages, (FIRST, WHOLE), (LAST, WHOLE)


def share_gradient(first, last):
    total = first.grad + last.grad.to_global(FIRST, WHOLE)
    first.grad, last.grad = total, total.to_global(LAST, WHOLE)


def own(tensor):
    return tensor.detach() if tensor.is_local else tensor.detach().to_local()


def misbehave(model):
    if given.fault == "drift":
        own(model.block[2].bias).add_(0.01)
    elif given.fault == "crash":
        raise ValueError("a bad batch")


flow.manual_seed(0)
model = LanguageModel()
stages, tokens_at, targets_at = place(model)
optimizers = [flow.optim.AdamW(parameters, lr=0.01) for parameters in stages]
schedulers = [flow.optim.lr_scheduler.StepLR(optimizer, 3, 0.5) for optimizer in optimizers]
data = np.random.default_rng(0 if tokens_at else RANK)

for step in range(1, STEPS + 1):
    batch = data.integers(VOCABULARY, size=(BATCH, LENGTH))
    tokens, targets = flow.tensor(batch), flow.tensor((3 * batch + 1).ravel() % VOCABULARY)
    if tokens_at:
        tokens = tokens.to_global(FIRST, WHOLE).to_global(*tokens_at)
        targets = targets.to_global(FIRST, WHOLE).to_global(*targets_at)
    if (RANK, step) == (FAULT_RANK, FAULT_STEP):
        misbehave(model)
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets)
    loss.backward()
    if given.strategy == "pipeline" and given.fault != "untied":
        share_gradient(model.embed.words.weight, model.decoder.weight)
    values = {"mean_loss" if tokens_at else "loss": loss.numpy()}
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5).numpy()
    if given.strategy != "pipeline" or RANK == 0:
        values["grad_norm"] = norm
    report(RANK, step, lr=optimizers[0].param_groups[0]["lr"], **values)
    for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
        optimizer.step()
        if given.fault != "uncleared":
            optimizer.zero_grad()
        scheduler.step()

weights = b"".join(parameter.numpy().tobytes() for parameter in model.parameters())
state = weights + flow.rand(1).numpy().tobytes()
Path(f"final-{RANK}").write_text(hashlib.sha256(state).hexdigest())
