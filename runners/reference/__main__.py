"""The trainer's command line."""

import argparse

from .faults import FAULTS
from .models import MODELS, PRECISIONS
from .recipe import InvalidRecipe, Recipe
from .strategies import STRATEGIES
from .training import OPTIMIZERS, train, train_in_workers


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Train a small transformer. Every strategy computes what `single` does.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option = parser.add_argument
    option(
        "--model",
        choices=MODELS,
        help="a ViT on digits, or a GPT on Python's manual; moe has experts",
    )
    option("--strategy", choices=STRATEGIES, help="how the ranks share the work")
    option("--precision", choices=PRECISIONS, help="of autocast; fp16 adds a gradient scaler")
    option("--optimizer", choices=OPTIMIZERS, help="SGD has momentum")
    option("--seed", type=int, help="of the initial weights and the order of the data")
    option("--steps", type=positive, help="how many updates")
    option("--batch", type=positive, help="examples in a step, over all ranks")
    option("--width", type=positive, help="features of a token")
    option("--depth", type=positive, help="how many blocks")
    option("--clip", type=float, metavar="NORM", help="clip the gradient of the whole model")
    option("--load", metavar="FILE", help="start from these weights")
    option("--save", metavar="FILE", help="write the whole model's weights at the end")
    option("--workers", type=positive, help="spawn this many ranks, with no need for torchrun")
    option("--fault", choices=FAULTS, help="a fault to inject")
    option("--where", metavar="GLOB", help="the parameters or modules that the fault affects")
    option("--size", type=float, help="the fault's relative size")
    option("--at", type=positive, metavar="STEP", help="the step at which the fault begins")
    parser.set_defaults(**vars(Recipe()))
    recipe = Recipe(**vars(parser.parse_args()))
    try:
        if recipe.workers:
            train_in_workers(recipe)
        else:
            train(recipe)
    except InvalidRecipe as error:
        parser.exit(2, f"error: {error}\n")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    main()
