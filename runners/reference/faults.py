"""Named faults. Each tampers with a rank's share of the work once, before training starts."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import world
from .models import build
from .recipe import Recipe, Unworkable
from .shards import gradients, local
from .strategies.share import Criterion, Share

Struck = TypeVar("Struck")
STALE_DRIVER = "stale-driver"


def drift(recipe: Recipe, share: Share) -> None:
    """The last rank alone shrinks its copy of the weights, at every step."""
    struck = _struck(recipe, share.model.named_parameters())

    def shrink(step: int) -> None:
        if step >= recipe.at and world.rank() == world.size() - 1:
            for parameter in struck.values():
                local(parameter).mul_(1 - recipe.size)

    _after_backward(share, shrink)


def gradient_scale(recipe: Recipe, share: Share) -> None:
    """The gradient is 1 + size times what it should be."""
    _multiply_gradients(recipe, share, lambda gradient: 1 + recipe.size)


def gradient_noise(recipe: Recipe, share: Share) -> None:
    """Each value of the gradient is too large or too small by that share, at random."""
    generator = torch.Generator()

    def factors(gradient: Tensor) -> Tensor:
        signs = torch.randint(2, gradient.shape, generator=generator.manual_seed(0)) * 2 - 1
        return (1 + recipe.size * signs).to(gradient.device)

    _multiply_gradients(recipe, share, factors)


def forward_scale(recipe: Recipe, share: Share) -> None:
    """A layer's output is 1 + size times what it should be, from the start."""
    for module in _struck(recipe, share.model.named_modules()).values():
        module.forward = lambda x, right=module.forward: right(x) * (1 + recipe.size)


def lost_weights(recipe: Recipe, share: Share) -> None:
    """The pipeline's stages are constructed anew, and so lose the weights that were loaded."""
    _require(recipe.strategy == "pp", "--strategy pp")
    fresh = build(replace(recipe, load=None, seed=recipe.seed + 1)).state_dict()
    share.model.load_state_dict(fresh, strict=False)


def untied(recipe: Recipe, share: Share) -> None:
    """The first and last stages no longer add up the gradients of the embedding that they share."""
    _require(recipe.model == "gpt" and "pp" in recipe.strategy, "--model gpt and a pipeline")
    share.ties.clear()


def short_batch(recipe: Recipe, share: Share) -> None:
    """One batch is half the size, like the last of an epoch, while stages expect a full one."""
    learn, steps = share.learn, itertools.count(1)

    def shortened(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        rows = len(inputs) // 2 if next(steps) == recipe.at else len(inputs)
        return learn(inputs[:rows], labels[:rows], criterion)

    share.learn = shortened


def local_overflow(recipe: Recipe, share: Share) -> None:
    """A gradient overflows, and the ranks of its stage tell no other stage."""
    needs = recipe.precision == "fp16" and "pp" in recipe.strategy
    _require(needs, "--precision fp16 and a pipeline")
    struck = _struck(recipe, share.model.named_parameters())
    stages = world.from_every_rank(tuple(share.model.blocks))
    groups = [[r for r, held in enumerate(stages) if held == own] for own in dict.fromkeys(stages)]
    share.skip_together, _ = dist.new_subgroups_by_enumeration(groups)

    def overflow(step: int) -> None:
        if step == recipe.at:
            for name in struck:
                gradients(share.model)[name].fill_(torch.inf)

    _after_backward(share, overflow)


def stale_driver(recipe: Recipe, share: Share) -> None:
    """The workers send nothing back, so the driver saves the weights that it started with."""
    _require(recipe.workers > 0, "--workers")


FAULTS = {
    "drift": drift,
    "gradient-scale": gradient_scale,
    "gradient-noise": gradient_noise,
    "forward-scale": forward_scale,
    "lost-weights": lost_weights,
    "untied": untied,
    "short-batch": short_batch,
    "local-overflow": local_overflow,
    STALE_DRIVER: stale_driver,
}


def inject(recipe: Recipe, share: Share) -> None:
    if recipe.fault:
        FAULTS[recipe.fault](recipe, share)


def _require(met: bool, what: str) -> None:
    if not met:
        raise Unworkable(f"this fault needs {what}.")


def _struck(recipe: Recipe, named: Iterable[tuple[str, Struck]]) -> dict[str, Struck]:
    struck = {name: part for name, part in named if fnmatchcase(name, recipe.where)}
    if not any(world.from_every_rank(bool(struck))):
        raise Unworkable(f"nothing that this fault can strike is named {recipe.where}.")
    return struck


def _multiply_gradients(
    recipe: Recipe, share: Share, factor: Callable[[Tensor], Tensor | float]
) -> None:
    struck = _struck(recipe, share.model.named_parameters())

    def multiply(step: int) -> None:
        for name, gradient in gradients(share.model).items():
            if step >= recipe.at and name in struck:
                gradient.mul_(factor(gradient))

    _after_backward(share, multiply)


def _after_backward(share: Share, act: Callable[[int], None]) -> None:
    learn, steps = share.learn, itertools.count(1)

    def tampered(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        loss = learn(inputs, labels, criterion)
        act(next(steps))
        return loss

    share.learn = tampered
