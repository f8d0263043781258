"""Compares the state with which an optimizer resumes with a file's, or with its own at the save."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracker.analysis.checkpoints import suffixes
from tracker.detectors.inexact_resume.difference import (
    HALF,
    Difference,
    as_float32,
    is_rounded,
    named,
)
from tracker.logs.arrays import unpack
from tracker.runners.probe.events import LoadedEvent, ResumedEvent, SavedOptimizer

_COUNT = "step"
_ADDED_BY_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}


class Entry(NamedTuple):
    dtype: str
    size: int
    digest: int  # of bfloat16 values, as if they were float32


class State:
    """A `SavedOptimizer`, by parameter and key."""

    def __init__(self, optimizer: SavedOptimizer, names: Sequence[str] | None = None) -> None:
        self.optimizer = optimizer
        self.weights: dict[str, Entry] = {}  # only a live optimizer has these
        self.counts: dict[str, int] = {}
        self.tensors: dict[tuple[str, str], Entry] = {}
        self.names = _distinct(optimizer.parameters) if names is None else names
        for column in optimizer.tensors:
            arrays = (column.owners, column.sizes, column.digests)
            for at, size, digest in zip(*(unpack(a, "<u8").tolist() for a in arrays), strict=True):
                entry = Entry(column.dtype, size, as_float32(digest, column.dtype))
                if not column.key:
                    self.weights[self.names[at]] = entry
                elif column.key == _COUNT:
                    self.counts[self.names[at]] = digest
                else:
                    self.tensors[self.names[at], column.key] = entry
        self.digests = {entry.digest for entry in self.tensors.values()} - {0}

    def lined_up(self, saved: SavedOptimizer) -> "State | None":
        """A file's state under these parameters' names, if it can be theirs."""
        if not any(name.startswith("#") for name in saved.parameters):
            own = set(self.names)
            names = [next((s for s in suffixes(n) if s in own), n) for n in saved.parameters]
            return None if own.isdisjoint(names) else State(saved, names)
        return State(saved, self.names) if len(saved.parameters) == len(self.names) else None

    def count_equal(self, then: "State") -> int:
        weights = sum(entry == self.weights.get(name) for name, entry in then.weights.items())
        return weights + len(then.digests & self.digests)

    def is_of_the_same_step(self, then: "State") -> bool:
        """Whether at least half of the trained weights, or of the state, are as they were."""
        trained = {name for (name, _), entry in then.tensors.items() if entry.digest}
        weights = [name for name in then.weights if name in trained or not trained]
        equal = sum(then.weights[name] == self.weights.get(name) for name in weights)
        kept = len(then.digests & self.digests)
        return 0 < equal >= len(weights) / 2 or 0 < kept >= len(then.digests) / 2


def _distinct(names: Sequence[str]) -> list[str]:
    """Two models of one optimizer may have a name in common."""
    first = {name: at for at, name in reversed(list(enumerate(names)))}
    return [name if first[name] == at else f"#{at}" for at, name in enumerate(names)]


def state_differences(now: State, saved: State) -> Iterator[Difference]:
    """The script may have mapped a file's order to its own, so only names show a swap."""
    by_reason: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for (name, key), old in saved.tensors.items():
        if reason := _reason(now, saved, name, key, old):
            by_reason[reason].append((name, key))
    for reason, entries in by_reason.items():
        words, names = named(name for name, _ in entries)
        keys = ", ".join(sorted({key for _, key in entries}))
        how = {
            "optimizer rounded": "was rounded to 16 bits",
            "optimizer swapped": "is that of other parameters",
            "optimizer": "started empty",
        }.get(reason, "is not the saved one")
        yield Difference(reason, f"the optimizer's state ({keys}) for {words} {how}", names)
    emptied = {name for name, _ in by_reason.get("optimizer", ())}
    is_placed = bool(saved.weights)
    counts = set(saved.counts.values())
    kept = dict.fromkeys(name for (name, _), one in now.tensors.items() if one.size)
    wrong = {
        name: count
        for name in kept
        if name in saved.counts and name not in emptied
        if (count := now.counts.get(name, 0)) not in counts
        or (is_placed and count != saved.counts[name])
    }
    if wrong and "optimizer swapped" not in by_reason:
        first, (words, names) = next(iter(wrong)), named(wrong)
        clause = f"the optimizer's step count for {words} was {wrong[first]}"
        yield Difference("optimizer count", f"{clause} instead of {saved.counts[first]}", names)


def _reason(now: State, saved: State, name: str, key: str, old: Entry) -> str | None:
    new, weight, is_live = now.tensors.get((name, key)), now.weights.get(name), bool(saved.weights)
    if weight is None or not weight.size or (new is not None and new.digest == old.digest):
        return None
    if is_live and saved.weights.get(name, weight).size != weight.size:  # sharded anew
        return None
    if new is None or not new.digest:
        if old.digest in now.digests:
            return "optimizer swapped" if is_live else None
        return "optimizer" if old.digest else None
    if new.digest in saved.digests:
        return "optimizer swapped" if is_live else None
    if new.size != old.size:
        return None
    is_half = new.dtype in HALF or is_rounded(new.digest, new.dtype)
    if is_half and old.dtype == "float32" and not is_rounded(old.digest, old.dtype):
        return "optimizer rounded"
    return "optimizer changed" if new.dtype == old.dtype else None


def least_different(now: State, candidates: Iterable[State]) -> list[Difference]:
    """Of several optimizers, it is the one that it is most like."""

    def likeness(saved: State) -> tuple[int, int]:
        sizes = (one.size == now.tensors.get(key, one).size for key, one in saved.tensors.items())
        return len(saved.digests & now.digests), sum(sizes)

    ranked = sorted(candidates, key=likeness, reverse=True)
    best = (one for one in ranked if likeness(one) == likeness(ranked[0]))
    return min((list(state_differences(now, one)) for one in best), key=len, default=[])


def has_other_settings(
    saved: Sequence[SavedOptimizer], resumed: ResumedEvent, first_rate: float | None
) -> bool:
    """A script that resumes builds the optimizer that it had. A new stage builds another."""
    own = set(resumed.state.settings if resumed.state else ()) - _ADDED_BY_SCHEDULERS
    kinds = [set(one.settings) - _ADDED_BY_SCHEDULERS for one in saved]
    if kinds and not any(own <= kind or kind <= own for kind in kinds):
        return True
    rate = resumed.initial_lr or resumed.lr
    if not saved or not rate or resumed.lr == first_rate != 0:
        return False
    initial = [one.initial_lr for one in saved if one.initial_lr is not None]
    if len(initial) == len(saved):
        return not any(math.isclose(rate, old) for old in initial)
    if all(one.lr == first_rate for one in saved):  # it was constant
        return True
    # A rate that is set by hand may have moved on a little, or begun its decay again.
    return all(rate <= (one.lr or 0) / 2 for one in saved)


def lost_schedule(
    loads: Sequence[LoadedEvent], resumed: ResumedEvent, first_rate: float | None
) -> Iterator[Difference]:
    saved = [one for load in loads for one in load.optimizers]
    epochs, epochs_now = [one for load in loads for one in load.schedulers], resumed.schedulers
    rates, rate = [one.lr for one in saved if one.lr is not None], resumed.lr or 0.0
    rate_differs = bool(rates and rate) and not any(math.isclose(rate, old) for old in rates)
    # A script may choose another rate. Its first one again, or a new schedule, is no choice.
    restarted = list(epochs_now) == [0] or any(one.initial_lr == rate for one in saved)
    if epochs and epochs_now and max(epochs_now) < min(epochs):
        clause = f"the LR scheduler started at {max(epochs_now)} instead of {min(epochs)}"
        yield Difference("schedule", clause, is_certain=bool(resumed.states))
    elif rate_differs and (rate == first_rate or restarted):
        yield Difference("schedule", f"the learning rate was {rate:g} instead of {rates[0]:g}")


def lost_scale(saved: Sequence[float], scale: float | None) -> Iterator[Difference]:
    # NaN is not equal to itself.
    if saved and scale is not None and repr(scale) not in map(repr, saved):
        yield Difference("scale", f"the loss scale was {scale:g} instead of {saved[0]:g}")
