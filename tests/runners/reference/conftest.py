import itertools
import json

import pytest
import torch

from tracker.logs.folder import DataFolder

# Recipes share one set of ranks, whose start costs more than their training.
SCRIPT = """
import json, sys
from tracker.runners.reference.distributed import process_group
from tracker.runners.reference.recipe import Recipe
from tracker.runners.reference.training import train

with process_group():
    for settings in json.loads(sys.argv[1]):
        train(Recipe(**settings))
"""


@pytest.fixture(scope="module")
def trained(launcher, tmp_path_factory):
    """The final weights of each recipe."""
    folder, numbers = tmp_path_factory.mktemp("trained"), itertools.count()
    (folder / "recipes.py").write_text(SCRIPT)

    def train(*recipes, ranks=0):
        recipes = [recipe | {"save": f"{next(numbers)}.pt"} for recipe in recipes]
        command = [folder / "recipes.py", json.dumps(recipes)]
        launcher.record(DataFolder(folder / "data"), *command, ranks=ranks, probe=False)
        return [torch.load(folder / recipe["save"]) for recipe in recipes]

    return train
