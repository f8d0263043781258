"""The faults of `--fault`. Each patches a rank's part of the model before training starts."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .context import ParallelAttention
from .distributed import all_gather_object, local, rank, world_size
from .models import Block, build
from .part import Criterion, ModelPart, plain_pass
from .recipe import InvalidRecipe, Recipe, require

Target = TypeVar("Target")
STALE_DRIVER = "stale-driver"


def drift(recipe: Recipe, part: ModelPart) -> None:
    """The last rank alone shrinks its replica of the weights, at every step."""

    def shrink(step: int, parameter: Tensor) -> None:
        if step >= recipe.at and rank() == world_size() - 1:
            local(parameter).mul_(1 - recipe.size)

    _after_backward(recipe, part, shrink)


def gradient_scale(recipe: Recipe, part: ModelPart) -> None:
    """The gradient is 1 + size times what it should be."""
    _multiply_gradients(recipe, part, lambda gradient: 1 + recipe.size)


def gradient_noise(recipe: Recipe, part: ModelPart) -> None:
    """Each value of the gradient is too large or too small by that fraction, at random."""
    generator = torch.Generator()

    def factors(gradient: Tensor) -> Tensor:
        signs = torch.randint(2, gradient.shape, generator=generator.manual_seed(0)) * 2 - 1
        return (1 + recipe.size * signs).to(gradient.device)

    _multiply_gradients(recipe, part, factors)


def forward_scale(recipe: Recipe, part: ModelPart) -> None:
    """A layer's output is 1 + size times what it should be, from the start."""
    for module in _targets(recipe, part.model.named_modules()):
        module.forward = lambda x, right=module.forward: right(x) * (1 + recipe.size)


def lost_weights(recipe: Recipe, part: ModelPart) -> None:
    """The pipeline's stages are constructed anew, and so lose the weights that were loaded."""
    require(recipe.strategy == "pp", "--strategy pp")
    fresh = build(replace(recipe, load=None, seed=recipe.seed + 1)).state_dict()
    part.model.load_state_dict(fresh, strict=False)


def untied(recipe: Recipe, part: ModelPart) -> None:
    """The first and last stages no longer add up the gradients of the embedding that they share."""
    require(part.model.causal and "pp" in recipe.strategy, "--model gpt and a pipeline")
    part.tied.clear()


def unwrapped(recipe: Recipe, part: ModelPart) -> None:
    """The loop calls the model, and not its DDP wrapper, so no gradient is reduced."""
    require(recipe.strategy == "ddp", "--strategy ddp")
    part.forward_backward = plain_pass(part.model)


def local_step(recipe: Recipe, part: ModelPart) -> None:
    """The loop steps the optimizer of its rank's own parameters, which broadcasts nothing."""
    require(recipe.strategy == "zero", "--strategy zero")
    sharded: Any = part.optimizer

    def inner(*arguments: Any, **settings: Any) -> Any:
        optimizer = sharded(*arguments, **settings)
        optimizer.step = optimizer.optim.step
        return optimizer

    part.optimizer = inner


def no_all_reduce(recipe: Recipe, part: ModelPart) -> None:
    """The last block is left as for gradient accumulation, so FSDP holds its gradients back."""
    require(recipe.strategy == "hsdp", "--strategy hsdp")
    block: Any = part.model.blocks[str(recipe.depth - 1)]
    block.set_requires_all_reduce(False)


def unreduced_norms(recipe: Recipe, part: ModelPart) -> None:
    """A norm's gradient from the rank's own tokens is taken for the whole, with no all-reduce."""
    from torch.distributed.tensor import DTensor

    require(recipe.strategy == "sp", "--strategy sp")

    def keep_own(step: int, parameter: Any) -> None:
        if step >= recipe.at:
            own = local(parameter.grad)
            parameter.grad = DTensor.from_local(own, parameter.device_mesh, parameter.placements)

    _after_backward(replace(recipe, where="blocks.*_norm.*"), part, keep_own)


def local_positions(recipe: Recipe, part: ModelPart) -> None:
    """Every rank counts the positions of its part of the sequence from 0."""
    require(recipe.strategy == "cp", "--strategy cp")
    assert part.model.embed is not None
    part.model.embed.first = 0


def local_mask(recipe: Recipe, part: ModelPart) -> None:
    """Every rank masks as if its queries began the sequence, which is what `is_causal` does."""
    require(recipe.strategy == "cp", "--strategy cp")
    for block in part.model.modules():
        if isinstance(block, Block) and isinstance(block.attend, ParallelAttention):
            block.attend.first = 0


def summed_experts(recipe: Recipe, part: ModelPart) -> None:
    """The experts' gradients are not divided by the number of ranks whose tokens they saw."""
    require(recipe.strategy == "ep", "--strategy ep")
    part.experts.clear()


def short_batch(recipe: Recipe, part: ModelPart) -> None:
    """One batch is half the size, like the last of an epoch, while stages expect a full one."""
    forward_backward, steps = part.forward_backward, itertools.count(1)

    def shortened(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        rows = len(inputs) // 2 if next(steps) == recipe.at else len(inputs)
        return forward_backward(inputs[:rows], labels[:rows], criterion)

    part.forward_backward = shortened


def local_overflow(recipe: Recipe, part: ModelPart) -> None:
    """A gradient overflows, and the ranks of its stage tell no other stage."""
    needs = recipe.precision == "fp16" and "pp" in recipe.strategy
    require(needs, "--precision fp16 and a pipeline")
    stages = all_gather_object(tuple(part.model.blocks))
    groups = [[r for r, held in enumerate(stages) if held == own] for own in dict.fromkeys(stages)]
    part.overflow_group, _ = dist.new_subgroups_by_enumeration(groups)

    def overflow(step: int, parameter: Tensor) -> None:
        if step == recipe.at and parameter.grad is not None:
            local(parameter.grad).fill_(torch.inf)

    _after_backward(recipe, part, overflow)


def stale_driver(recipe: Recipe, part: ModelPart) -> None:
    """The workers send nothing back, so the driver saves the weights that it started with."""
    require(recipe.workers > 0, "--workers")


FAULTS = {
    "drift": drift,
    "gradient-scale": gradient_scale,
    "gradient-noise": gradient_noise,
    "forward-scale": forward_scale,
    "lost-weights": lost_weights,
    "untied": untied,
    "unwrapped": unwrapped,
    "local-step": local_step,
    "no-all-reduce": no_all_reduce,
    "unreduced-norms": unreduced_norms,
    "local-positions": local_positions,
    "local-mask": local_mask,
    "summed-experts": summed_experts,
    "short-batch": short_batch,
    "local-overflow": local_overflow,
    STALE_DRIVER: stale_driver,
}


def inject(recipe: Recipe, part: ModelPart) -> None:
    if recipe.fault:
        FAULTS[recipe.fault](recipe, part)


def _targets(recipe: Recipe, named: Iterable[tuple[str, Target]]) -> list[Target]:
    targets = [target for name, target in named if fnmatchcase(name, recipe.where)]
    if not any(all_gather_object(bool(targets))):
        raise InvalidRecipe(f"nothing that this fault can affect is named {recipe.where}.")
    return targets


def _multiply_gradients(
    recipe: Recipe, part: ModelPart, factor: Callable[[Tensor], Tensor | float]
) -> None:
    def multiply(step: int, parameter: Tensor) -> None:
        if step >= recipe.at and parameter.grad is not None:
            local(parameter.grad).mul_(factor(local(parameter.grad)))

    _after_backward(recipe, part, multiply)


def _after_backward(recipe: Recipe, part: ModelPart, act: Callable[[int, Tensor], None]) -> None:
    """Calls `act` with the step and each parameter that the fault affects."""
    targets = _targets(recipe, part.model.named_parameters())
    forward_backward, steps = part.forward_backward, itertools.count(1)

    def patched(inputs: Tensor, labels: Tensor, criterion: Criterion) -> Tensor | None:
        loss, step = forward_backward(inputs, labels, criterion), next(steps)
        for parameter in targets:
            act(step, parameter)
        return loss

    part.forward_backward = patched
