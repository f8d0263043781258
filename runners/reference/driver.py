"""Trains as Ray does: a driver holds the model, and workers that it spawns train copies."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch.multiprocessing.spawn import spawn

from .faults import STALE_DRIVER
from .models import build
from .recipe import Recipe
from .training import train


def drive(recipe: Recipe) -> None:
    model = build(recipe)
    with tempfile.TemporaryDirectory() as scratch:
        result = None if recipe.fault == STALE_DRIVER else str(Path(scratch, "result.pt"))
        rendezvous = Path(scratch, "rendezvous").as_uri()
        spawn(_work, (replace(recipe, save=result), rendezvous), recipe.workers)
        if result:
            model.load_state_dict(torch.load(result, weights_only=True))
    if recipe.save:
        torch.save(model.state_dict(), recipe.save)


def _work(rank: int, recipe: Recipe, rendezvous: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(recipe.workers))
    torch.set_num_threads(1)
    train(recipe, rendezvous)
