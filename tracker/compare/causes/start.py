"""Differences at step 0: in the weights, or in how they were cut into shards."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.causes.divergence import Cause, divergence, factor_text, named
from tracker.compare.layouts import Cut
from tracker.compare.matching import Matching, Pair
from tracker.compare.pieces import START
from tracker.compare.sketch import SUM, Sketch, ratio, relative_distance
from tracker.compare.units import Unit

_UNRELATED = 0.5  # the distance, as estimated, of weights that have nothing in common
_USUAL_DEVIATIONS = (0.02, 0.01, 1.0)


def initial_findings(matching: Matching) -> Iterator[Finding]:
    differing = [pair for pair in matching.pairs if not pair.starts_equal]
    repeated = [pair for pair in differing if _repeats_a_shard(pair)]
    if matching.misshapen:
        yield _misshapen(matching.misshapen)
    if repeated:
        yield divergence(
            Cause.MISSING_SHARD,
            f"A shard is missing at step 0: ranks that should hold different shards of "
            f"{_named(repeated)} hold the same values.",
            "Check the index by which each rank takes its shard, and that no DDP wrapper or "
            "broadcast spans ranks that hold different shards.",
            step=0,
            parameters=_names(repeated),
            ranks=_ranks(repeated),
        )
    if others := [pair for pair in differing if pair not in repeated]:
        yield _other_weights(others, matching)


def misplaced_shards(pairs: Sequence[Pair]) -> Finding | None:
    """Shards out of rank order are right only if the layers around them agree on the order."""
    cut = [p for p in pairs if p.fit.candidate.cut is not Cut.NONE and not p.reference.is_constant]
    moved = [pair for pair in cut if pair.fit.candidate.order]
    agreed = len({pair.fit.candidate.order for pair in cut}) == 1
    if not moved or (agreed and len({pair.candidate.module for pair in moved}) > 1):
        return None
    holders = [piece.ranks[0] for piece in moved[0].fit.candidate.groups[0]]
    return divergence(
        Cause.MISPLACED_SHARD,
        f"Shards of {_named(moved)} are misplaced at step 0: the values are the reference's, but "
        f"their order is that of ranks {', '.join(map(str, holders))}, and the gradients differ.",
        "Take each rank's shard by its rank in the tensor-parallel group, in every layer alike.",
        step=0,
        parameters=_names(moved),
        ranks=(rank for pair in moved for rank in pair.candidate.ranks),
    )


def are_shards(units: list[tuple[Unit, Unit]]) -> bool:
    """Whether the candidate's ranks hold different parts of these, and not copies of a whole."""
    return any(
        len({piece.sketch[START].values.tobytes() for piece in theirs.pieces}) > 1
        or (len(theirs.pieces) > 1 and theirs.is_constant and not theirs.parameter.ddp)
        for _, theirs in units
    )


def _misshapen(units: list[tuple[Unit, Unit]]) -> Finding:
    ours, theirs = units[0]
    names = [unit.name for unit, _ in units]
    shapes = phrases.listed([str(list(piece.parameter.shape)) for piece in theirs.pieces], 4)
    told = f"{ours.name} is {list(ours.parameter.shape)} in the reference, and {shapes}"
    is_cut = are_shards(units)
    return divergence(
        Cause.MISSING_SHARD if is_cut else Cause.INITIAL_WEIGHTS,
        f"A shard is missing or has the wrong size at step 0: those of {named(names)} do not add "
        "up to the reference's shape."
        if is_cut
        else f"The shapes of {named(names)} differ at step 0.",
        "Check that both runs build the same model"
        + (", and that a size which does not divide evenly leaves no remainder out" * is_cut)
        + ".",
        step=0,
        parameters=names,
        ranks=(rank for _, unit in units for rank in unit.ranks),
        details=[f"{told} on {phrases.ranks(theirs.ranks)} of the candidate."],
    )


def _other_weights(differing: list[Pair], matching: Matching) -> Finding:
    share = f"{len(differing)} of {phrases.count(len(matching.pairs), 'parameter')}"
    summary = f"The weights of {share} differ at step 0, before any update: {_named(differing)}."
    fresh = [pair for pair in differing if _is_unrelated(pair) and _looks_fresh(pair, 1)]
    far = max(max(pair.fit.start_distances) for pair in differing)
    details = [f"The largest relative distance is {far:.2g}."]
    cause = Cause.INITIAL_WEIGHTS
    advice = "Start both runs from the same weights, and check how they are loaded and sharded."
    if 2 * len(fresh) >= len(differing):
        cause, summary = Cause.FRESH_WEIGHTS, f"{summary} They look freshly initialised."
        advice = (
            "Load the weights after the model is split, or split the loaded modules instead of "
            "building new ones. If both runs start from random weights, build the whole model "
            "from one seed on every rank before sharding it."
        )
        if matching.is_complete and all(_looks_fresh(pair, 0) for pair in fresh):
            details.append("So do the reference's: the runs may only differ in their seed.")
        if len({rank for pair in matching.pairs for rank in pair.candidate.ranks}) == 1:
            advice = "Use one seed in both runs, or load the same weights once the model is built."
    if lone := [unit.name for unit in (*matching.only_reference, *matching.only_candidate)]:
        details.append(f"The models differ too: only one run has {named(lone)} in its shape.")
    ours, theirs = _starts(differing[0])
    factor = float(ratio(ours, theirs))
    if factor and relative_distance(ours.times(factor), theirs) < differing[0].fit.tolerance:
        details.append(f"{differing[0].names[0]} is {factor_text(factor)} times the reference's.")
    return divergence(
        cause,
        summary,
        advice,
        step=0,
        parameters=_names(differing),
        ranks=_ranks(differing),
        details=details,
    )


def _starts(pair: Pair) -> tuple[Sketch, Sketch]:
    ours, copy = pair.fit.pairs[int(np.argmax(pair.fit.start_distances))]
    return ours[START], copy.sketch[START]


def _is_unrelated(pair: Pair) -> bool:
    ours, theirs = _starts(pair)
    turned = ours.times(ratio(ours, theirs))
    return pair.candidate.is_constant or bool(relative_distance(turned, theirs) > _UNRELATED)


def _looks_fresh(pair: Pair, side: int) -> bool:
    """Whether the values are constant, or have the mean and spread of a usual initialiser."""
    unit, sketch = (pair.reference, pair.candidate)[side], _starts(pair)[side]
    if unit.is_constant:
        return True
    deviation = math.sqrt(sketch.squares / sketch.size)
    if not abs(sketch.values[SUM]) <= 4 * deviation * math.sqrt(sketch.size):
        return False
    if len(pair.reference.parameter.shape) < 2:
        return True  # a bias is drawn by the width of its layer's input, which it does not show
    usual = list(_USUAL_DEVIATIONS)
    for shape in (pair.reference.parameter.shape, unit.parameter.shape):
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        fans = (fan_in, fan_out, (fan_in + fan_out) / 2)
        usual += [math.sqrt(gain / max(fan, 1)) for fan in fans for gain in (1 / 3, 1, 2)]
    spread = 0.01 + 3 / math.sqrt(sketch.size)
    return any(abs(deviation / expected - 1) < spread for expected in usual)


def _repeats_a_shard(pair: Pair) -> bool:
    if pair.candidate.is_constant:
        return False
    shards = [piece.sketch[START] for piece in pair.fit.candidate.groups[0] if piece.sketch.size]
    return len({shard.values.tobytes() for shard in shards}) < len(shards)


def _names(pairs: Sequence[Pair]) -> list[str]:
    return [name for pair in pairs for name in pair.names]


def _named(pairs: Sequence[Pair]) -> str:
    return named(_names(pairs))


def _ranks(pairs: Sequence[Pair]) -> Iterator[int]:
    for pair in pairs:
        for (_, copy), gap in zip(pair.fit.pairs, pair.fit.start_distances, strict=True):
            yield from copy.ranks if gap > pair.fit.tolerance else ()
