"""Ways to feed a loop from a DataLoader, some of which repeat data. Also see `loop.py`."""

import random
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loop import BATCH, CLASSES, FEATURES, ddp, main, network, rank
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    get_worker_info,
)

SIZE = 10 * BATCH


def _data(size=SIZE, seed=0):
    inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))


class _Augmented:
    def __init__(self, size=SIZE, noise=lambda self: random.random()):
        self.data, self.noise, self.rng = _data(size), noise, np.random.default_rng(0)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        inputs, label = self.data[index]
        return inputs + self.noise(self), label


class _Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.samples(worker.id if worker else 0))


def _trainer(accumulate=1):
    model = ddp(network()) if dist.is_initialized() else network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    random.seed(rank())

    def epoch(loader):
        for number, (inputs, labels) in enumerate(loader, start=1):
            F.cross_entropy(model(inputs), labels).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()

    return epoch


def _fit(loader, epochs=1, before=lambda number: None, accumulate=1):
    epoch = _trainer(accumulate)
    for number in range(epochs):
        before(number)
        epoch(loader)


# The order of epochs.


def validation_resets_the_seed():
    loader = DataLoader(_Augmented(), BATCH, shuffle=True)
    _fit(loader, 4, lambda number: number and torch.manual_seed(7))


def wrapped_sampler_with_persistent_workers():
    data = _Augmented()
    batches = BatchSampler(DistributedSampler(data, 1, 0), BATCH, drop_last=True)
    loader = DataLoader(data, batch_sampler=batches, num_workers=2, persistent_workers=True)
    _fit(loader, 2, accumulate=2)


def loader_built_for_each_epoch():
    epoch = _trainer()
    for _ in range(3):
        generator = torch.Generator().manual_seed(0)
        epoch(DataLoader(_Augmented(), BATCH, shuffle=True, generator=generator))


def set_epoch_on_rank_zero():
    sampler = DistributedSampler(data := _data(2 * SIZE))
    _fit(DataLoader(data, BATCH, sampler=sampler), 3, lambda n: rank() or sampler.set_epoch(n))


def first_of_two_loaders_is_forgotten():
    epoch, parts = _trainer(), [_data(seed=seed) for seed in (0, 1)]
    loaders = [DataLoader(one, BATCH, sampler=DistributedSampler(one, 1, 0)) for one in parts]
    for number in range(3):
        loaders[1].sampler.set_epoch(number)
        epoch(map(torch.cat, zip(*pair, strict=True)) for pair in zip(*loaders, strict=True))


def orders_that_rightly_repeat():
    def loader(data, **options):
        return DataLoader(data, BATCH, sampler=DistributedSampler(data, 1, 0, **options))

    epoch = _trainer()
    unshuffled, validation = loader(_data(), shuffle=False), loader(_data(seed=1))
    by_length = DataLoader(_data(seed=2), BATCH, sampler=torch.randperm(SIZE).tolist())
    one_batch, tiny = loader(_data(seed=3)), DataLoader(_data(3), 1, shuffle=True)
    whole = DataLoader(_data(seed=4), SIZE, sampler=DistributedSampler(range(SIZE), 1, 0))
    for file in range(10, 14):
        for each in unshuffled, by_length, islice(one_batch, 1), tiny, whole:
            epoch(each)
        epoch(loader(_data(seed=file)))
        list(validation)
    warmed = loader(_data(seed=5))
    epoch(islice(warmed, 5))
    epoch(warmed)


def a_new_model_for_each_seed():
    loader = DataLoader(_data(), BATCH, shuffle=True)
    for _ in range(3):
        _fit(loader)


# Workers.


def _unsplit(samples, workers=2):
    _fit(DataLoader(_Stream(samples), BATCH, num_workers=workers))


def three_workers_read_everything():
    _unsplit(lambda worker: _data(), workers=3)


def workers_shuffle_one_stream():
    _unsplit(lambda worker: Subset(_data(), torch.randperm(SIZE).tolist()))


def workers_augment_one_stream():
    _unsplit(lambda worker: _Augmented())


def workers_copy_a_generator():
    _fit(DataLoader(_Augmented(noise=lambda self: self.rng.random()), BATCH, num_workers=2))


def workers_get_one_seed():
    _fit(DataLoader(_Augmented(), BATCH, num_workers=2, worker_init_fn=lambda _: random.seed(1)))


def workers_that_rightly_agree():
    def shuffled_alike_and_split(worker):
        return Subset(_data(), random.Random(0).sample(range(SIZE), SIZE)[worker::2])

    def with_replacement(worker):
        return Subset(_data(), torch.randint(SIZE, (3 * SIZE,)).tolist())

    def constant(worker):
        return [_data()[0]] * SIZE

    def own_file_sorted_by_class(worker):
        return TensorDataset(_data(seed=worker).tensors[0], torch.arange(SIZE) * CLASSES // SIZE)

    def seeded_alike_each_time(self):
        random.seed(0)
        return random.random()

    epoch = _trainer()
    for samples in shuffled_alike_and_split, with_replacement, constant, own_file_sorted_by_class:
        stream = type(samples.__name__, (_Stream,), {})(samples)
        epoch(DataLoader(stream, BATCH, num_workers=2))
    epoch(DataLoader(_Augmented(noise=seeded_alike_each_time), BATCH, num_workers=2))


# Shards.


def seed_plus_rank():
    data = _data(100_000)
    _trainer()(islice(DataLoader(data, BATCH, sampler=DistributedSampler(data, seed=rank())), 6))


def local_rank_with_augmentation():
    data = _Augmented(2 * SIZE)
    _fit(DataLoader(data, BATCH, sampler=DistributedSampler(data, 2, rank() % 2)))


def local_rank_without():
    data = _data(2 * SIZE)
    _fit(DataLoader(data, BATCH, sampler=DistributedSampler(data, 2, rank() % 2)))


def slices_overlap():
    start = rank() * SIZE // 2
    _fit(DataLoader(Subset(_data(2 * SIZE), range(start, start + SIZE)), BATCH, shuffle=True))


def own_permutation_then_split():
    data = _Augmented(6 * SIZE)
    order = random.Random(rank()).sample(range(len(data)), len(data))
    _fit(DataLoader(data, BATCH, sampler=order[rank() :: 2]))


def each_rank_shuffles_everything():
    generator = torch.Generator().manual_seed(rank())
    _fit(DataLoader(_data(), BATCH, shuffle=True, generator=generator))


def shards_that_rightly_share():
    epoch, generator = _trainer(), torch.Generator().manual_seed(rank())
    padded, own = _data(2 * SIZE - 1), _data(seed=1 + rank())
    epoch(DataLoader(padded, BATCH, sampler=DistributedSampler(padded)))
    epoch(DataLoader(own, BATCH, sampler=DistributedSampler(own, 2, 0)))  # as one node of each
    epoch(DataLoader(own, BATCH, shuffle=True, generator=generator))
    in_turns = TensorDataset(own.tensors[0], torch.arange(SIZE) % CLASSES)
    epoch(DataLoader(in_turns, BATCH, sampler=random.sample(range(SIZE), SIZE)))
    drawn = RandomSampler(range(SIZE), replacement=True, generator=generator)
    epoch(DataLoader(_data(), BATCH, sampler=drawn))
    thrice = [index for index in range(SIZE) for _ in range(3)][rank() :: 2]
    epoch(DataLoader(_Augmented(), BATCH, sampler=thrice))


main(globals())
