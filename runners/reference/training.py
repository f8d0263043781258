"""The training loop, which is the same for every strategy and knows nothing of faults."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from . import world
from .datasets import batches
from .faults import inject
from .models import build
from .recipe import Recipe
from .shards import LocalScaler, Whole, gradients
from .strategies import split
from .strategies.share import Share

OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, {"lr": 3e-3}),
    "sgd": (torch.optim.SGD, {"lr": 0.03, "momentum": 0.9}),
}
PRINTED_STEPS = 4


def train(recipe: Recipe, rendezvous: str | None = None) -> None:
    """Do this rank's part. Ranks are found as torchrun announces them, in the environment."""
    with world.joined(rendezvous) as device:
        model = build(recipe).to(device)
        whole = Whole(model)
        share = split(recipe.strategy, model, device)
        inject(recipe, share)
        _loop(recipe, share, whole, device)
        if recipe.save:
            weights = whole.weights(model)
            if world.rank() == 0:
                torch.save(weights, recipe.save)


def _loop(recipe: Recipe, share: Share, whole: Whole, device: torch.device) -> None:
    kind, settings = OPTIMIZERS[recipe.optimizer]
    # One fused call cannot take both DTensors and plain tensors.
    optimizer = kind(share.model.parameters(), foreach=False, **settings)
    scaler = LocalScaler(device.type, 2.0**10, enabled=recipe.precision == "fp16")
    scaler.scale(torch.ones((), device=device))  # sets it up on stages that have no loss

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        return scaler.scale(F.cross_entropy(logits.flatten(0, -2), labels.flatten()))

    for step, (inputs, labels) in enumerate(batches(recipe, share.part, share.parts), start=1):
        optimizer.zero_grad()
        loss = share.learn(inputs.to(device), labels.to(device), criterion)
        due = step % max(recipe.steps // PRINTED_STEPS, 1) == 0
        if due and loss is not None and world.rank() == world.size() - 1:
            print(f"step {step} loss {loss.item() / scaler.get_scale():.4f}", flush=True)
        overflow = scaler.is_enabled() and _agree_on_overflow(share)
        scaler.unscale_(optimizer)
        if recipe.clip and not overflow:
            whole.clip(share.model, recipe.clip)
        scaler.step(optimizer)
        scaler.update()


def _agree_on_overflow(share: Share) -> bool:
    """A scaler sees its own rank alone, so one rank's overflow is planted on the others."""
    own = list(gradients(share.model).values())
    overflow = torch.stack([~gradient.isfinite().all() for gradient in own]).any().float()
    if world.size() > 1:
        dist.all_reduce(overflow, dist.ReduceOp.MAX, share.skip_together)
    if overflow:
        max(own, key=Tensor.numel).fill_(torch.inf)
    return bool(overflow)
