"""Training loops of many shapes, one after another. It prints what each step trained on."""

import itertools
import json

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

ROWS = list(torch.arange(22 * 3).view(22, 3))
model = nn.Embedding(66, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
steps = []


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def step(loop, *passes):
    optimizer.zero_grad()
    for batches in passes:
        sum(model(batch).mean() for batch in batches).backward()
    optimizer.step()
    steps.append([loop, sum(batch.numel() for batches in passes for batch in batches) // 3])


def plain(loop, loader):
    for batch in loader:
        step(loop, [batch["input_ids"] if isinstance(batch, dict) else batch])


def in_pairs(loader):
    batches = iter(loader)
    while pair := list(itertools.islice(batches, 2)):
        yield pair


def one_ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


plain("plain", DataLoader(ROWS, 4))
plain("tokens", DataLoader([{"input_ids": row} for row in ROWS], 4))
plain("time first", DataLoader(ROWS, 4, collate_fn=pad_sequence))
plain("packed", DataLoader(ROWS, 4, collate_fn=lambda rows: torch.cat(rows)[None]))
workers = DataLoader(ROWS, 4, collate_fn=torch.cat, num_workers=1, persistent_workers=True)
plain(
    "workers",
    itertools.chain(itertools.islice(workers, 4), itertools.chain.from_iterable([workers])),
)
plain("stream", DataLoader(Stream(), 4))
plain("packed stream", DataLoader(Stream(), 4, collate_fn=torch.cat))
plain("one ahead", one_ahead(DataLoader(ROWS, 4)))
for pair in in_pairs(DataLoader(ROWS, 4)):
    step("accumulated", *([batch] for batch in pair))
for batch in DataLoader(ROWS, 4):
    step("microbatches", *([part] for part in batch.chunk(2)))
for batch in DataLoader(ROWS, 4):
    step("evaluated", [batch])
    with torch.no_grad():
        [model(rows) for rows in DataLoader(ROWS, 5)]
for number, batch in enumerate(DataLoader(ROWS, 4)):
    step("evaluated with gradients on", [batch])
    for rows in DataLoader(ROWS, 5) if number == 2 else ():
        model(rows)
for pair in in_pairs(DataLoader(ROWS, 4)):
    step("one pass for two", pair)
for pair in zip(DataLoader(ROWS, 4), DataLoader(ROWS, 2), strict=False):
    step("two loaders", pair)
plain("batches from the dataset", DataLoader(torch.stack(ROWS).split(4), None))
plain("no loader", torch.stack(ROWS).split(4))
for batch in DataLoader(ROWS, 4):
    step("two steps a batch", [batch])
    step("two steps a batch", [batch])
print(json.dumps(steps))
