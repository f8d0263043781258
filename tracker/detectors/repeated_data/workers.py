"""A DataLoader's workers that give the same samples, or draw the same random numbers."""

from collections import Counter
from typing import Any

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.detectors.repeated_data.epoch import Epoch, Numbers, overlap
from tracker.detectors.repeated_data.kind import REPEATED_DATA

MIN_ROUNDS = 6  # of one batch from each worker, where only the labels can show a repeat
_GLOBAL_GENERATORS = ("torch", "random", "numpy.random")
_SPLIT = (
    "In the dataset's `__iter__`, read `torch.utils.data.get_worker_info()` and give each worker "
    "its own part of the stream."
)


def repeating_workers(epoch: Epoch) -> Finding | None:
    if epoch.event.workers < 2:
        return None
    return _same_samples(epoch) if epoch.event.iterable else _same_random_numbers(epoch)


def _same_samples(epoch: Epoch) -> Finding | None:
    event = epoch.event
    who = f"The {event.workers} workers of the DataLoader over {event.sampler}"
    # The loader asks its workers in turn.
    if found := overlap(epoch.samples, epoch.batch % event.workers, epoch.batch):
        summary = (
            f"{who} repeat each other: {found.share:.0%} of an epoch's first samples had already "
            "come from another worker."
        )
        # Workers that each shuffle all of the data for ever only sample from it, which is a choice.
        is_fault = found.keeps_order or _each_gave_all(epoch, found.share)
        severity = Severity.WARNING if is_fault else Severity.INFO
        return _finding(epoch, found.first_batch, severity, summary, _SPLIT, share=found.share)
    if _has_equal_rounds(epoch, epoch.labels):
        summary = f"{who} give batches with the same labels, so they read the same samples."
        return _finding(epoch, 1, Severity.WARNING, summary, _SPLIT)
    return None


def _each_gave_all(epoch: Epoch, share: float) -> bool:
    return share > 0.9 * (1 - 1 / epoch.event.workers)


def _has_equal_rounds(epoch: Epoch, hashes: Numbers) -> bool:
    """Whether each batch comes once from every worker, and never again."""
    workers = epoch.event.workers
    batches = [part.tobytes() for part in np.split(hashes, np.cumsum(epoch.event.sizes)[:-1])]
    rounds = [set(batches[n : n + workers]) for n in range(0, len(batches) - workers + 1, workers)]
    is_varied = len(set().union(*rounds)) >= max(MIN_ROUNDS, 0.9 * len(rounds))
    return is_varied and all(len(one) == 1 for one in rounds)


def _same_random_numbers(epoch: Epoch) -> Finding | None:
    generators = epoch.event.generators or {}
    names = [name for name, states in generators.items() if max(Counter(states).values()) > 1]
    if not names:
        return None
    summary = (
        f"The DataLoader's {epoch.event.workers} workers draw the same random numbers from "
        f"{phrases.listed(names)}, so they repeat each other's augmentations."
    )
    advice = "In `worker_init_fn`, seed it from `torch.utils.data.get_worker_info().seed`. "
    if names[0] in _GLOBAL_GENERATORS:
        advice += "Something now gives it one fixed seed in every worker."
    else:
        advice += "Each worker starts with a copy of a generator that was made before it."
    return _finding(epoch, 1, Severity.WARNING, summary, advice, generators=names)


def _finding(
    epoch: Epoch, batch: int, severity: Severity, summary: str, advice: str, **facts: Any
) -> Finding:
    step = epoch.event.steps[min(batch, len(epoch.event.steps) - 1)]
    evidence = {"repeats": "workers", "workers": epoch.event.workers, **facts}
    return Finding(
        REPEATED_DATA.name, severity, summary, advice, step, evidence=evidence, key="workers"
    )
