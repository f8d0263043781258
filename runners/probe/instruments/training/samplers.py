"""What a DataLoader's sampler declares. Samplers share no interface, so this goes by names."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

from ...events import EpochEvent, SamplerShard

_RANDOM_CLASS = re.compile("Random|Shuffl")
_RANDOM_ATTRIBUTES = ("seed", "generator", "rng")
_REPEATING_CLASS = re.compile("Repeat|Weighted|^RA[A-Z]")  # RA is repeated augmentation
_REPEATING_ATTRIBUTE = re.compile("repe[at]|^replacement$")


def _nested(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps, the innermost last."""
    for _ in range(4):
        if sampler is not None:
            yield sampler
            own = _attributes(sampler)
            sampler = own.get("sampler", own.get("batch_sampler"))


def _attributes(holder: Any) -> dict[str, Any]:
    return getattr(holder, "__dict__", {})


def sampler_shard(sampler: Any) -> SamplerShard | None:
    """Which of how many parts of the data set a sampler gives this rank."""
    distributed = sys.modules["torch.utils.data.distributed"].DistributedSampler
    for one in _nested(sampler):
        own = _attributes(one)
        if isinstance(one, distributed):
            part = [own.get("rank"), own.get("num_replicas")]
        else:  # Accelerate's BatchSamplerShard
            part = [own.get("process_index"), own.get("num_processes")]
        if isinstance(part[0], int) and isinstance(part[1], int) and part[1] > 1:
            return SamplerShard(part[0], part[1])
    return None


def batch_count(iterator: Any) -> int | None:
    """Only where torch's own sampler knows it: the script's `__len__` could do anything."""
    sampler = iterator._index_sampler
    inner = getattr(sampler, "sampler", sampler)
    known = ("SequentialSampler", "RandomSampler", "DistributedSampler")
    if type(inner).__name__ not in known or not type(sampler).__module__.startswith("torch."):
        return None
    try:
        return len(sampler)
    except Exception:  # the loader is about to raise it to the script
        return None


def describe_order(iterator: Any, event: EpochEvent) -> None:
    """An iterable dataset is its own sampler."""
    chain = [iterator._dataset] if event.iterable else list(_nested(iterator._index_sampler))
    innermost = _attributes(chain[-1])
    event.sampler, event.batches = type(chain[-1]).__name__, batch_count(iterator)
    event.shuffle = any(_shuffles(one, event.iterable) for one in chain)
    event.repeats = any(map(_repeats, chain))
    event.shard = sampler_shard(iterator._index_sampler)
    seed, epoch = innermost.get("seed"), innermost.get("epoch", innermost.get("_epoch"))
    event.seed = seed % (1 << 63) if type(seed) is int else None
    event.epoch = epoch if type(epoch) is int else None


def _shuffles(sampler: Any, is_dataset: bool) -> bool:
    own = _attributes(sampler)
    switches = [one for name, one in own.items() if "shuffl" in name and type(one) is bool]
    if switches:
        return all(switches)
    if is_dataset:  # its seed may be what makes its samples
        return own.get("_shuffling") is not None  # Hugging Face's streams
    has_seed = any(own.get(name) is not None for name in _RANDOM_ATTRIBUTES)
    return has_seed or bool(_RANDOM_CLASS.search(type(sampler).__name__))


def _repeats(sampler: Any) -> bool:
    settings = (
        one for name, one in _attributes(sampler).items() if _REPEATING_ATTRIBUTE.search(name)
    )
    is_set = any(one is True or (type(one) is int and one > 1) for one in settings)
    return is_set or bool(_REPEATING_CLASS.search(type(sampler).__name__))
