"""Loops that hold on to memory or to checkpoints, for good or for a while. Also see `loop.py`."""

import collections
import functools
import os
import shutil
import weakref
from types import SimpleNamespace

import numpy as np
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


def outputs_are_kept():
    """Beside a buffer that is full. No variable of the script's may outlive its use."""
    log = SimpleNamespace(outputs=[], capacity=10)
    replay = collections.deque((torch.ones(MIB) for _ in range(10)), maxlen=10)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 101):
        loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        freed = weakref.ref(loss)
        del loss
        assert freed() is None
        replay.append(torch.ones(MIB))
        log.outputs.append({"step": step, "values": torch.ones(MIB)})


def deque_still_fills():
    replay = collections.deque(maxlen=200)
    train(network(), steps=100, after=lambda step: replay.append((step, torch.ones(MIB))))


def lists_with_a_capacity_still_fill():
    replay = SimpleNamespace(capacity=200, states=[], actions=[], rewards=[])

    def add(step):
        for field in (replay.states, replay.actions, replay.rewards):
            field.append(np.ones(MIB // 3, np.float32))

    train(network(), steps=100, after=add)


def array_still_fills():
    replay = np.zeros((200, MIB), np.float32)
    train(network(), steps=100, after=lambda step: replay[step].fill(1))


def dataset_still_caches():
    class Cached(torch.utils.data.Dataset):
        def __len__(self):
            return 200 * BATCH

        @functools.cache  # noqa: B019
        def __getitem__(self, index):
            return torch.full((MIB // BATCH,), index / len(self))

    batches = iter(torch.utils.data.DataLoader(Cached(), BATCH))
    train(network(), steps=100, loss=lambda model, step: model(next(batches)[:, :10]).mean())


def workers_keep_every_sample():
    class Leaking(list):
        kept = ()

        def __getitem__(self, index):
            self.kept += (torch.ones(MIB // BATCH),)
            return super().__getitem__(index)

    samples = Leaking(torch.randn(48 * BATCH, 10))
    loader = torch.utils.data.DataLoader(samples, BATCH, num_workers=1, persistent_workers=True)
    batches = (inputs for _ in range(2) for inputs in loader)
    train(network(), steps=94, loss=lambda model, step: model(next(batches)).square().mean())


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
