"""Real data that needs no download, in batches that depend on the seed alone."""

import gzip
import importlib.util
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from .recipe import InvalidRecipe, Recipe

PATCHES, PIXELS, DIGITS = 4, 16, 10
CONTEXT, CHARACTERS = 16, 128
_DIGITS_FILE = "datasets/data/digits.csv.gz"


def digits() -> TensorDataset:
    """scikit-learn's handwritten digits, each cut into four patches of 4 × 4 pixels."""
    # Its file, and not `load_digits`: importing scikit-learn takes longer than the training.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise InvalidRecipe("the ViT's digits come with scikit-learn, which is not installed.")
    lines = gzip.decompress((Path(package.origin).parent / _DIGITS_FILE).read_bytes()).split()
    rows = torch.tensor([[int(value) for value in line.split(b",")] for line in lines])
    patches = (rows[:, :-1] / 8 - 1).view(-1, 2, 4, 2, 4).transpose(2, 3)
    return TensorDataset(patches.reshape(-1, PATCHES, PIXELS), rows[:, -1])


def manual() -> TensorDataset:
    """Python's language reference, as runs of characters and the characters that follow."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    runs = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
    return TensorDataset(runs[:, :-1].long(), runs[:, 1:].long())


DATASETS = {"vit": digits, "gpt": manual, "moe": manual}


def batches(recipe: Recipe, dp_rank: int, dp_size: int) -> DataLoader[tuple[Tensor, ...]]:
    """One data-parallel rank's slice of each step's global batch."""
    if recipe.batch % dp_size:
        raise InvalidRecipe(
            f"a batch of {recipe.batch} cannot be split evenly over {dp_size} ranks."
        )
    dataset, needed = DATASETS[recipe.model](), recipe.steps * recipe.batch
    shuffler = torch.Generator().manual_seed(recipe.seed)
    size = len(dataset)
    epochs = [torch.randperm(size, generator=shuffler) for _ in range(0, needed, size)]
    order = torch.cat(epochs)[:needed].view(recipe.steps, dp_size, -1)
    return DataLoader(dataset, batch_sampler=order[:, dp_rank].tolist())
