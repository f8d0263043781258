"""Epochs that come in the order of the one before, although the sampler is set to shuffle."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.detectors.repeated_data.epoch import Epoch
from tracker.detectors.repeated_data.kind import REPEATED_DATA

MAX_LOADERS = 8
LASTING_REPEATS = (
    3  # fewer, and then a new order, are phases of a script that each begin at epoch 0
)


@dataclass
class _Repeats:
    first: Epoch  # the first that repeats
    follows_whole_epoch: bool  # as opposed to a warm-up, or a search for a learning rate
    count: int = 1
    has_ended: bool = False


@dataclass
class _Loader:
    last: Epoch
    repeats: _Repeats | None = None
    past: _Repeats | None = None
    usual: int = 0  # the most repeats that a new order has followed

    def add(self, epoch: Epoch) -> None:
        last, self.last = self.last, epoch
        if _repeats(epoch, last):
            if self.repeats:
                self.repeats.count += 1
            else:
                self.repeats = _Repeats(epoch, _was_whole(last, epoch.step))
        elif ended := self.repeats:
            if ended.count >= LASTING_REPEATS and not self.past:
                self.past, ended.has_ended = ended, True
            self.repeats, self.usual = None, max(self.usual, ended.count)

    def faults(self) -> Iterator[_Repeats]:
        repeats = self.repeats
        if repeats and repeats.count > max(self.usual, not repeats.follows_whole_epoch):
            yield repeats
        if self.past:
            yield self.past


class Orders:
    """One rank's loaders."""

    def __init__(self) -> None:
        self.loaders: deque[_Loader] = deque(maxlen=MAX_LOADERS)

    def add(self, epoch: Epoch) -> None:
        if not epoch.event.shuffle:
            return
        same = (one for one in self.loaders if one.last.event.dataset == epoch.event.dataset)
        # A script may build its dataset anew for each epoch, from the same data or from other.
        alike = (one for one in self.loaders if epoch.has_content_of(one.last))
        if loader := next(same, None) or next(alike, None):
            loader.add(epoch)
        else:
            self.loaders.append(_Loader(epoch))


def _repeats(epoch: Epoch, last: Epoch) -> bool:
    is_next = epoch.event.stage == last.event.stage and epoch.step >= last.event.steps[-1]
    is_sorted = epoch.indices.any() and (np.diff(epoch.indices) >= 0).all()
    return is_next and not is_sorted and epoch.has_order_of(last)


def _was_whole(epoch: Epoch, next_step: int) -> bool:
    """Judged by the pace of its first batches."""
    steps, batches = epoch.event.steps, epoch.event.batches
    per_step = max(steps.count(step) for step in steps)
    taken = next_step - epoch.step + 1
    if batches is not None:
        return taken * per_step >= batches
    # Of a sampler that is not torch's own, such as Accelerate's, only the data's length is known.
    length, ranks = epoch.event.length, epoch.event.shard[1] if epoch.event.shard else 1
    pace = len(np.unique(epoch.indices[epoch.indices != 0])) / (steps[-1] - steps[0] + 1)
    return length is not None and taken * pace * ranks >= length


def repeated_order(orders: dict[int, Orders]) -> Finding | None:
    faults = [
        (rank, repeats)
        for rank, own in sorted(orders.items())
        for loader in own.loaders
        for repeats in loader.faults()
    ]
    if not faults:
        return None
    _, repeats = min(faults, key=lambda fault: fault[1].first.step)
    event, ranks = repeats.first.event, tuple(sorted({rank for rank, _ in faults}))
    where = f" on {phrases.ranks(ranks)}" if len(ranks) < len(orders) else ""
    if event.epoch is None:
        cause = "Its seed or generator is probably reset before each epoch."
        advice = (
            "Seed once, before the first epoch. Look for a call of `manual_seed` in the loop or in "
            "the validation, and for a generator that is made anew for each epoch."
        )
    else:
        cause = f"Its epoch was {event.epoch} when the order first came again."
        advice = (
            f"Call `set_epoch(epoch)` on the {event.sampler} before each epoch, on every rank, and "
            "have it shuffle by that number."
        )
        if event.iterable and event.workers:
            advice += " Persistent workers keep their own copy of a dataset, and miss that call."
    return Finding(
        REPEATED_DATA.name,
        Severity.WARNING,
        summary=f"From step {phrases.step(repeats.first.step)}, each epoch{where} repeats the "
        f"order of the one before, although its {event.sampler} is set to shuffle. {cause}",
        advice=advice,
        step=repeats.first.step,
        ranks=ranks,
        evidence={"repeats": "order", "sampler": event.sampler, "epochs": repeats.count},
        key="order",
        resolved=all(one.has_ended for _, one in faults),
    )
