"""Loops that hold on to memory or to checkpoints, for good or for a while. Also see `loop.py`."""

import functools
import os
import shutil
from types import SimpleNamespace

import torch
from loop import BATCH, batch, loss_of, main, network, train
from torch import nn

MIB = 1 << 18  # float32 values


def hooks_pile_up():
    model = network()

    def watch(step):
        if step > 60:
            model.stem.register_forward_hook(lambda *_, kept=torch.ones(MIB): None)  # noqa: B008

    train(model, steps=180, after=watch)


def losses_are_kept():
    history = []

    def loss(model, step):
        history.append((loss_of(model, step), torch.ones(MIB)))
        return history[-1][0]

    train(network(), steps=100, loss=loss)


def workers_cache_every_sample():
    class Cached:
        def __len__(self):
            return 100 * BATCH

        @functools.cache  # noqa: B019
        def read(self, index):
            return torch.full((MIB // BATCH,), index / len(self))

        def __getitem__(self, index):
            return self.read(index)[:10].clone()

    batches = iter(torch.utils.data.DataLoader(Cached(), BATCH, num_workers=1))
    train(network(), steps=96, loss=lambda model, step: model(next(batches)).square().mean())


def cache_fills_and_file_is_mapped():
    cache = {}
    with open("data.bin", "wb") as file:
        file.truncate(4 * MIB * 120)
    mapped = torch.from_file("data.bin", shared=True, size=MIB * 120)

    def loss(model, step):
        cache.setdefault(step % 90, torch.ones(MIB))
        return model(batch(step)[0] + mapped[(step - 1) * MIB : step * MIB].sum()).square().mean()

    train(network(), steps=120, loss=loss)
    os.remove("data.bin")


def _save(keep):
    """On a disk that has room for nine checkpoints."""
    model = nn.Sequential(network(), nn.Linear(4, 4))
    os.mkdir("saves")

    def room(path):
        sizes = [os.path.getsize(f"saves/{name}/model.pt") for name in os.listdir("saves")]
        return SimpleNamespace(f_bavail=9 * sizes[0] - sum(sizes), f_frsize=1)

    def save(step):
        if step % 2 == 0:
            os.mkdir("partial")
            torch.save(model.state_dict(), "partial/model.pt")
            os.rename("partial", f"saves/{step}")
            shutil.rmtree(f"saves/{step - 2 * keep}", ignore_errors=True)

    os.statvfs = room
    train(model, steps=15, after=save)


def keeps_every_checkpoint():
    _save(keep=100)


def keeps_four_checkpoints():
    _save(keep=4)


main(globals())
