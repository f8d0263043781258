"""Replicas that each keep a part of the gradient: their sum or mean is the reference's."""

import math
from functools import reduce
from operator import add

from tracker.analysis.findings import Finding
from tracker.compare.causes import clipping
from tracker.compare.causes.divergence import Cause, Mismatch
from tracker.compare.distances import ComparedParam
from tracker.compare.shards import GRADIENTS
from tracker.compare.sketch import Sketch, distance

_TIED = " In the reference they are one tied tensor."


def unreduced_gradients(mismatch: Mismatch) -> Finding | None:
    for factors in ({}, _as_clipped_alike(mismatch)):
        found: dict[str | None, list[ComparedParam]] = {}
        for param in mismatch.params:
            whole, parts = param.sketch[GRADIENTS, mismatch.at], _parts(mismatch, param, factors)
            if all(distance(whole, part) <= mismatch.limit(param) for part in parts):
                continue  # it differs only because the norm that it was clipped by does
            found.setdefault(_reduction(whole, parts, mismatch.limit(param)), []).append(param)
        wrong = sum(map(len, found.values()))
        for word, params in found.items():
            # Where others differ too, an all-reduce is missing inside the backward pass.
            if word and len(params) >= 0.8 * wrong:
                return _finding(mismatch, params, word)
    return None


def _as_clipped_alike(mismatch: Mismatch) -> dict[int, float]:
    """By rank, what takes its gradients to those that the reference's clipping would have left."""
    runs, at = mismatch.runs, mismatch.at
    ours = clipping.norms_before(runs.reference, mismatch.step)
    records = runs.candidate.at(mismatch.step)
    theirs = clipping.norms_before(runs.candidate, mismatch.step)
    if not ours or len(theirs) != len(records):
        return {}
    allowed = clipping.limit(runs, at)
    # Unless the reference shows the limit, the candidate's norm is that, or has not been changed.
    reached = allowed or clipping.whole_norms(runs, at)[1] or math.inf
    shrunk = allowed / ours[0] if allowed else 1
    norms = zip(records, theirs, strict=True)
    return {record.rank: shrunk * max(1, norm / reached) for record, norm in norms}


def _parts(mismatch: Mismatch, param: ComparedParam, factors: dict[int, float]) -> list[Sketch]:
    """The gradients of its replicas, each distinct one once."""
    same = (p for p in mismatch.runs.params if p.pair.reference is param.pair.reference)
    parts = {
        own.values.tobytes(): own.times(factors.get(replica.ranks[0], 1))
        for other in same
        for _, replica in other.pair.alignment.pairs
        if (own := replica.sketch[GRADIENTS, mismatch.at]).seen
    }
    return list(parts.values())


def _reduction(whole: Sketch, parts: list[Sketch], limit: float) -> str | None:
    shares = {"sum": 1, "mean": 1 / len(parts)} if len(parts) > 1 else {}
    total = reduce(add, parts)
    return next(
        (w for w, share in shares.items() if distance(whole, total.times(share)) <= limit), None
    )


def _finding(mismatch: Mismatch, params: list[ComparedParam], word: str) -> Finding:
    tied = len({param.pair.candidate.name for param in params}) > 1 and all(
        param.pair.reference.row.aliases for param in params
    )
    return mismatch.finding(
        Cause.UNREDUCED_GRADIENTS,
        f"At step {mismatch.step} each replica of {mismatch.named(params)} has a different "
        f"gradient, and their {word} is the reference's.{_TIED if tied else ''}",
        f"All-reduce these gradients to their {word} over the replicas, before the optimizer "
        "steps.",
        params,
        reduction=word,
    )
