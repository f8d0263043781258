"""Data-parallel ranks whose parts of one epoch overlap.

Ranks that get the very same batches are left to `duplicate_data`, which can tell a fault from
shared prompts.
"""

from collections.abc import Iterable

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.analysis.majority import group_by, group_ranks
from tracker.detectors.repeated_data.epoch import MIN_DISTINCT, Epoch, Numbers, overlap_of_ranks
from tracker.detectors.repeated_data.kind import REPEATED_DATA

Epochs = dict[int, Epoch]  # of one data-parallel group, by rank

_UNSPLIT_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "SequentialSampler")
_GLOBAL_RANK = (
    "Split the data by the data-parallel rank and the number of such ranks, not by the local rank "
    "or the number on one node."
)
_ONE_SEED = (
    "Shuffle with the same seed and epoch on every rank, and only then give each its part. "
    "Add the rank only to the seed for dropout and augmentation."
)


def overlapping_shards(epochs: Epochs) -> Finding | None:
    twins = group_by(sorted(epochs), lambda rank: _batches(epochs[rank]))
    epochs = {ranks[0]: epochs[ranks[0]] for ranks in twins.values()}
    if len(epochs) < 2 or any(one.event.repeats for one in epochs.values()):
        return None
    return _different_seeds(epochs) or _same_samples(epochs)


def _batches(epoch: Epoch) -> str:
    """Equal for ranks that are not known to have got different batches."""
    return epoch.event.samples if epoch.samples.any() else epoch.event.indices


def _is_split(epochs: Epochs) -> bool:
    """Whether the samplers declare different parts of one whole."""
    shards = [one.event.shard for one in epochs.values()]
    counts = {shard and shard.replicas for shard in shards}
    return len(set(shards)) == len(shards) and len(counts) == 1 and None not in counts


def _different_seeds(epochs: Epochs) -> Finding | None:
    """This needs no sample in common, of which the start of a large dataset has few."""
    events = {rank: one.event for rank, one in epochs.items()}
    settings = {(one.sampler, one.shuffle, one.length) for one in events.values()}
    if len(settings) > 1 or settings.pop()[:2] != ("DistributedSampler", True):
        return None
    seeds = group_ranks((rank, (one.seed or 0) + (one.epoch or 0)) for rank, one in events.items())
    if len(seeds) < 2 or not _is_split(epochs):
        return None
    firsts = ((phrases.ranks(ranks), events[ranks[0]]) for ranks in seeds.values())
    given = [f"{who} with seed {one.seed} at epoch {one.epoch}" for who, one in firsts]
    summary = (
        f"The shards of {phrases.ranks(epochs)} overlap, and each epoch leaves samples out. Their "
        f"DistributedSamplers shuffle differently: {phrases.listed(given, 2)}."
    )
    return _finding(epochs, epochs, Severity.WARNING, summary, _ONE_SEED)


def _same_samples(epochs: Epochs) -> Finding | None:
    ranks, own = list(epochs), list(epochs.values())
    hashes = [one.samples for one in own], [one.labels for one in own]
    has_one_dataset = any(_has_one_dataset(own, one) for one in hashes)
    keys = [one.indices if has_one_dataset else one.samples for one in own]
    if not (found := overlap_of_ranks(ranks, own, keys)):
        return None
    # Repeated augmentation hands the copies of a sample to neighbouring ranks at about one step.
    if _is_split(epochs) and found.batches_apart <= 1:
        return None
    event = own[0].event
    summary = (
        f"The shards of {phrases.ranks(found.readers)} overlap: {found.share:.0%} of an epoch's "
        "first samples had already gone to another rank."
    )
    shards = group_ranks((rank, one.event.shard) for rank, one in epochs.items())
    if shared := [(shard, ranks) for shard, ranks in shards.items() if shard and len(ranks) > 1]:
        shard, alike = shared[0]
        summary += (
            f" The samplers of {phrases.ranks(alike)} all take part {shard.rank} of "
            f"{shard.replicas}."
        )
        return _finding(epochs, found.readers, Severity.WARNING, summary, _GLOBAL_RANK)
    # Each rank may be meant to go through all of the data in its own order, or to slice the batch.
    reads_all = has_one_dataset and event.sampler in _UNSPLIT_SAMPLERS
    is_choice = reads_all or not found.batches_apart or (event.iterable and not found.keeps_order)
    advice = _GLOBAL_RANK if found.keeps_order else _ONE_SEED
    if not has_one_dataset and not event.iterable:
        advice = "Check the bounds of each rank's part, and the seed of any shuffle before that."
    if reads_all:
        advice = "If an epoch should give each sample once, use a DistributedSampler."
    severity = Severity.INFO if is_choice else Severity.WARNING
    return _finding(epochs, found.readers, severity, summary, advice)


def _has_one_dataset(epochs: list[Epoch], hashes: list[Numbers]) -> bool:
    """Whether an index stands for the same sample on every rank, however it is then augmented."""
    if len({one.event.length for one in epochs}) > 1:
        return False
    indices, values = np.concatenate([one.indices for one in epochs]), np.concatenate(hashes)
    known = np.flatnonzero((indices != 0) & (values != 0))
    order = known[np.argsort(indices[known])]
    is_repeat = indices[order[1:]] == indices[order[:-1]]
    earlier, later = order[:-1][is_repeat], order[1:][is_repeat]
    if not np.array_equal(values[earlier], values[later]):
        return False
    return _is_irregular(indices[earlier], values[earlier])


def _is_irregular(indices: Numbers, values: Numbers) -> bool:
    """Labels that are nearly all the same, or taken in turns, agree in different datasets."""
    if np.count_nonzero(values != np.roll(values, 1)) < MIN_DISTINCT:
        return False
    classes = len(np.unique(values))
    is_few = 2 * classes <= len(np.unique(indices))
    return not (is_few and len(np.unique(values << 24 | indices % classes)) == classes)


def _finding(
    epochs: Epochs, ranks: Iterable[int], severity: Severity, summary: str, advice: str
) -> Finding:
    return Finding(
        REPEATED_DATA.name,
        severity,
        summary,
        advice,
        step=min(one.step for one in epochs.values()),
        ranks=tuple(sorted(ranks)),
        evidence={"repeats": "shards"},
        key="shards",
    )
