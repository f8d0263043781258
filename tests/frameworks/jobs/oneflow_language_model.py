"""A language model with a tied embedding, trained by OneFlow in eager mode.

--strategy ddp        local tensors under OneFlow's DistributedDataParallel
--strategy global     global tensors: the batch split in two and, with four ranks, a layer too
--strategy pipeline   two stages, each with a copy of the tied weight and an optimizer of its own
"""

import hashlib
import time
from pathlib import Path

import after_master  # noqa: F401
import numpy as np
import oneflow as flow
from language_model import LanguageModel, batch, given, loss_of, optimizer_for
from oneflow import nn
from witness import FAULT_RANK, FAULT_STEP, STEPS, report

RANK, RANKS = flow.env.get_rank(), flow.env.get_world_size()
WHOLE, split = flow.sbp.broadcast, flow.sbp.split
FIRST, LAST = flow.placement("cpu", [0]), flow.placement("cpu", [RANKS - 1])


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
    elif given.fault == "stuck":
        time.sleep(600)


def to_last_stage(hidden):
    return hidden.to_global(LAST, WHOLE) if given.strategy == "pipeline" else hidden


flow.manual_seed(0)
model = LanguageModel()
stages, tokens_at, targets_at = place(model)
optimizers, schedulers = zip(*map(optimizer_for, stages), strict=True)

for step in range(1, STEPS + 1):
    tokens, targets = batch(step) if tokens_at else batch(step, RANK, RANKS)
    if tokens_at:
        tokens = tokens.to_global(FIRST, WHOLE).to_global(*tokens_at)
        targets = targets.to_global(FIRST, WHOLE).to_global(*targets_at)
    if (RANK, step) == (FAULT_RANK, FAULT_STEP):
        misbehave(model)
    if given.fault == "forward" and step == FAULT_STEP:
        model.embed.norm.eps = 0.5
    loss = loss_of(model(tokens, to_last_stage), targets)
    (loss * RANKS if given.fault == "summed" else loss).backward()
    if given.strategy == "pipeline" and given.fault != "untied":
        share_gradient(model.embed.words.weight, model.decoder.weight)
    values = {"mean_loss" if tokens_at else "loss": loss.numpy()}
    norm = nn.utils.clip_grad_norm_(model.parameters(), given.clip).numpy()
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
