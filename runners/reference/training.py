"""The training loop, which is the same for every strategy and knows nothing of faults."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from .datasets import batches
from .distributed import FullModel, LocalScaler, gradients, process_group, rank, world_size
from .faults import STALE_DRIVER, inject
from .models import build
from .part import ModelPart
from .recipe import Recipe
from .strategies import parallelize

OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, {"lr": 3e-3}),
    "sgd": (torch.optim.SGD, {"lr": 0.03, "momentum": 0.9}),
}
PRINTED_STEPS = 4


def train(recipe: Recipe, rendezvous: str | None = None) -> None:
    """Trains on this rank, which it learns from torchrun's environment variables."""
    with process_group(rendezvous) as device:
        model = build(recipe).to(device)
        full = FullModel(model)
        part = parallelize(recipe.strategy, model, device)
        inject(recipe, part)
        _loop(recipe, part, full, device)
        if recipe.save:
            weights = full.weights(model)
            if rank() == 0:
                torch.save(weights, recipe.save)


def _loop(recipe: Recipe, part: ModelPart, full: FullModel, device: torch.device) -> None:
    kind, settings = OPTIMIZERS[recipe.optimizer]
    # One fused call cannot take both DTensors and plain tensors.
    optimizer = part.optimizer(part.model.parameters(), kind, foreach=False, **settings)
    scaler = LocalScaler(device.type, 2.0**10, enabled=recipe.precision == "fp16")
    scaler.scale(torch.ones((), device=device))  # sets it up on stages that have no loss

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        return scaler.scale(F.cross_entropy(logits.flatten(0, -2), labels.flatten()))

    for step, (inputs, labels) in enumerate(batches(recipe, part.dp_rank, part.dp_size), start=1):
        optimizer.zero_grad()
        loss = part.forward_backward(inputs.to(device), labels.to(device), criterion)
        due = step % max(recipe.steps // PRINTED_STEPS, 1) == 0
        if due and loss is not None and rank() == world_size() - 1:
            print(f"step {step} loss {loss.item() / scaler.get_scale():.4f}", flush=True)
        overflow = scaler.is_enabled() and _agree_on_overflow(part)
        scaler.unscale_(optimizer)
        if recipe.clip and not overflow:
            full.clip(part.model, recipe.clip)
        scaler.step(optimizer)
        scaler.update()


def _agree_on_overflow(part: ModelPart) -> bool:
    """A scaler sees its own rank alone, so one rank's overflow is copied to the others."""
    own = list(gradients(part.model).values())
    overflow = torch.stack([~gradient.isfinite().all() for gradient in own]).any().float()
    if world_size() > 1:
        dist.all_reduce(overflow, dist.ReduceOp.MAX, part.overflow_group)
    if overflow:
        max(own, key=Tensor.numel).fill_(torch.inf)
    return bool(overflow)


def train_in_workers(recipe: Recipe) -> None:
    """As Ray does: this process, the driver, holds the model, and workers train replicas."""
    model = build(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        result = None if recipe.fault == STALE_DRIVER else str(Path(scratch, "result.pt"))
        rendezvous = Path(scratch, "rendezvous").as_uri()
        spawn(_worker, (replace(recipe, save=result), rendezvous), recipe.workers)
        if result:
            model.load_state_dict(torch.load(result, weights_only=True))
    if recipe.save:
        torch.save(model.state_dict(), recipe.save)


def _worker(index: int, recipe: Recipe, rendezvous: str) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(recipe.workers))
    torch.set_num_threads(1)
    train(recipe, rendezvous)
