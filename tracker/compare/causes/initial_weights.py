"""Differences at step 0: in the weights, or in how they were sharded."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.causes.divergence import Cause, divergence, factor_text, named
from tracker.compare.layouts import Split
from tracker.compare.matching import Matching, Pair
from tracker.compare.parameters import FullParam
from tracker.compare.result import difference_text
from tracker.compare.shards import START
from tracker.compare.sketch import SUM, Sketch, ratio, relative_distance

_UNRELATED = 0.5  # the distance, as estimated, of weights that have nothing in common
_USUAL_DEVIATIONS = (0.02, 0.01, 1.0)


def initial_weight_findings(matching: Matching) -> Iterator[Finding]:
    differing = [pair for pair in matching.pairs if not pair.starts_equal]
    repeated = [pair for pair in differing if _repeats_a_shard(pair)]
    if matching.wrong_shape:
        yield _wrong_shapes(matching.wrong_shape)
    if repeated:
        yield _at_start(
            repeated,
            Cause.MISSING_SHARD,
            f"A shard is missing at step 0: ranks that should hold different shards of "
            f"{named(_names(repeated))} hold the same values.",
            "Check the index by which each rank takes its shard, and that no DDP wrapper or "
            "broadcast spans ranks that hold different shards.",
        )
    if others := [pair for pair in differing if pair not in repeated]:
        yield _other_weights(others, matching)


def misplaced_shards(pairs: Sequence[Pair]) -> Finding | None:
    """Shards out of rank order are right only if the layers around them agree on the order."""
    pairs = [pair for pair in pairs if not pair.reference.is_constant]
    split = [pair for pair in pairs if pair.alignment.candidate.split is not Split.NONE]
    moved = [pair for pair in split if pair.alignment.candidate.order]
    agreed = len({pair.alignment.candidate.order for pair in split}) == 1
    if not moved or (agreed and len({pair.candidate.module for pair in moved}) > 1):
        return None
    names = _names(moved)
    holders = [shard.ranks[0] for shard in moved[0].alignment.candidate.groups[0]]
    return divergence(
        Cause.MISPLACED_SHARD,
        f"Shards of {named(names)} are misplaced at step 0: the values are the reference's, but "
        f"their order is that of ranks {', '.join(map(str, holders))}, and the gradients differ.",
        "Take each rank's shard by its rank in the tensor-parallel group, in every layer alike.",
        step=0,
        parameters=names,
        ranks=(rank for pair in moved for rank in pair.candidate.ranks),
    )


def are_shards(params: Sequence[tuple[FullParam, FullParam]]) -> bool:
    """Whether the candidate's ranks hold different parts of these, and not replicas of a whole."""
    return any(
        len({shard.sketch[START].values.tobytes() for shard in theirs.shards}) > 1
        or (len(theirs.shards) > 1 and theirs.is_constant and not theirs.row.ddp)
        for _, theirs in params
    )


def _wrong_shapes(params: Sequence[tuple[FullParam, FullParam]]) -> Finding:
    ours, theirs = params[0]
    names = [param.name for param, _ in params]
    shapes = phrases.listed([str(list(shard.row.shape)) for shard in theirs.shards], 4)
    text = f"{ours.name} is {list(ours.row.shape)} in the reference, and {shapes}"
    cause, summary = Cause.INITIAL_WEIGHTS, f"The shapes of {named(names)} differ at step 0."
    advice = "Check that both runs build the same model"
    if are_shards(params):
        cause = Cause.MISSING_SHARD
        summary = f"At step 0 the shards of {named(names)} do not add up to the reference's shape."
        advice += ", and that no shard is missing, as when an uneven split drops its remainder"
    return divergence(
        cause,
        summary,
        f"{advice}.",
        step=0,
        parameters=names,
        ranks=(rank for _, param in params for rank in param.ranks),
        details=[f"{text} on {phrases.ranks(theirs.ranks)} of the candidate."],
    )


def _other_weights(differing: list[Pair], matching: Matching) -> Finding:
    share = f"{len(differing)} of {phrases.count(len(matching.pairs), 'parameter')}"
    names = named(_names(differing))
    summary = f"The weights of {share} differ at step 0, before any update: {names}."
    fresh = [pair for pair in differing if _is_unrelated(pair) and _looks_fresh(pair, 1)]
    worst = max(differing, key=lambda pair: max(pair.alignment.start_distances))
    size = difference_text(max(worst.alignment.start_distances), worst.alignment.tolerance)
    details = [f"The weights of {worst.names[0]} {size}."]
    cause = Cause.INITIAL_WEIGHTS
    advice = "Start both runs from the same weights, and check how they are loaded and sharded."
    if 2 * len(fresh) >= len(differing):
        cause, summary = Cause.FRESH_WEIGHTS, f"{summary} They look freshly initialised."
        advice = (
            "Load the weights after the model is split, or split the loaded modules instead of "
            "building new ones. If both runs start from random weights, build the whole model "
            "from one seed on every rank before sharding it."
        )
        if not matching.unmatched and all(_looks_fresh(pair, 0) for pair in fresh):
            details.append("So do the reference's: the runs may only differ in their seed.")
        if len({rank for pair in matching.pairs for rank in pair.candidate.ranks}) == 1:
            advice = "Use one seed in both runs, or load the same weights once the model is built."
    if unmatched := [param.name for param in matching.unmatched]:
        details.append(f"The models differ too: only one run has {named(unmatched)} in its shape.")
    ours, theirs = _starts(differing[0])
    factor = float(ratio(ours, theirs))
    if factor and relative_distance(ours.times(factor), theirs) < differing[0].alignment.tolerance:
        details.append(f"{differing[0].names[0]} is {factor_text(factor)} times the reference's.")
    return _at_start(differing, cause, summary, advice, *details)


def _at_start(pairs: list[Pair], cause: Cause, summary: str, advice: str, *details: str) -> Finding:
    """Of pairs whose initial weights differ, on the ranks where they do."""
    ranks: list[int] = []
    for alignment in (pair.alignment for pair in pairs):
        for (_, replica), gap in zip(alignment.pairs, alignment.start_distances, strict=True):
            ranks += replica.ranks if gap > alignment.tolerance else ()
    names = _names(pairs)
    return divergence(
        cause, summary, advice, step=0, parameters=names, ranks=ranks, details=details
    )


def _starts(pair: Pair) -> tuple[Sketch, Sketch]:
    ours, replica = pair.alignment.pairs[int(np.argmax(pair.alignment.start_distances))]
    return ours[START], replica.sketch[START]


def _is_unrelated(pair: Pair) -> bool:
    ours, theirs = _starts(pair)
    turned = ours.times(ratio(ours, theirs))
    return pair.candidate.is_constant or bool(relative_distance(turned, theirs) > _UNRELATED)


def _looks_fresh(pair: Pair, side: int) -> bool:
    """Whether the values are constant, or have the mean and spread of a usual initialiser."""
    param, sketch = (pair.reference, pair.candidate)[side], _starts(pair)[side]
    if param.is_constant:
        return True
    deviation = math.sqrt(sketch.squares / sketch.size)
    if not abs(sketch.values[SUM]) <= 4 * deviation * math.sqrt(sketch.size):
        return False
    if len(pair.reference.row.shape) < 2:
        return True  # a bias is drawn by the width of its layer's input, which it does not show
    usual = list(_USUAL_DEVIATIONS)
    for shape in (pair.reference.row.shape, param.row.shape):
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        fans = (fan_in, fan_out, (fan_in + fan_out) / 2)
        usual += [math.sqrt(gain / max(fan, 1)) for fan in fans for gain in (1 / 3, 1, 2)]
    spread = 0.01 + 3 / math.sqrt(sketch.size)
    return any(abs(deviation / expected - 1) < spread for expected in usual)


def _repeats_a_shard(pair: Pair) -> bool:
    if pair.candidate.is_constant:
        return False
    shards = [
        shard.sketch[START] for shard in pair.alignment.candidate.groups[0] if shard.sketch.size
    ]
    return len({shard.values.tobytes() for shard in shards}) < len(shards)


def _names(pairs: Sequence[Pair]) -> list[str]:
    return [name for pair in pairs for name in pair.names]
