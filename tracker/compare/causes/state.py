"""Differences in what is kept beside the weights: an optimizer's state, and buffers."""

from collections.abc import Sequence

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.buffers import BufferDifference
from tracker.compare.causes.divergence import Cause, Mismatch, divergence, factor_text, named
from tracker.compare.result import difference_text


def other_moments(mismatch: Mismatch) -> Finding:
    at, keys = mismatch.at, {}
    for key in mismatch.runs.states:
        params = [p for p in mismatch.params if key in mismatch.runs.differing_moments(p, at)]
        ratios = [p.moments[key].ratio(at) for p in params if p.moments[key].all_multiples[at]]
        is_scaled = (
            ratios and len(ratios) >= 0.8 * len(params) and np.ptp(ratios) <= 0.1 * max(ratios)
        )
        if params:
            keys[key] = float(np.median(ratios)) if is_scaled else None
    how = [
        f"{key} differs"
        if ratio is None
        else f"{key} is {factor_text(ratio)} times the reference's"
        for key, ratio in keys.items()
    ]
    advice = (
        "The optimizers' settings agree. Check the betas or momentum that the step really uses, "
        "and look for state that is reset, shared, or filled from another gradient."
    )
    return mismatch.finding(
        Cause.OPTIMIZER_STATE,
        f"At step {mismatch.step} the gradients agree, but the optimizer's state for "
        f"{mismatch.named()} does not: {phrases.listed(how)}.",
        advice,
        state=keys,
    )


def other_buffers(differences: Sequence[BufferDifference]) -> Finding | None:
    """Of the first step at which any differs that should not. Constants come before statistics."""
    judged = [one for one in differences if not one.is_local]
    if not judged:
        return None
    first = min(judged, key=lambda one: (one.step, not one.is_constant))
    alike = [
        one for one in judged if (one.step, one.is_constant) == (first.step, first.is_constant)
    ]
    names, worst = [one.name for one in alike], max(alike, key=lambda one: one.distance)
    what = f"buffer {names[0]} differs" if len(names) == 1 else f"buffers {named(names)} differ"
    advice = (
        "Check the momentum and mode of these modules, that a checkpoint restores their buffers, "
        "and that no extra forward pass in training mode, such as a recomputation, updates them."
    )
    if first.is_constant:
        what += ", which training does not change in the reference"
        advice = (
            "Check how these are built and loaded. After to_empty() or a meta device, a buffer "
            "that is not in the state_dict must be computed again."
        )
    return divergence(
        Cause.BUFFERS,
        f"At step {first.step} the {what}.",
        advice,
        step=first.step,
        parameters=names,
        ranks=(rank for one in alike for rank in one.ranks),
        details=[f"The values of {worst.name} {difference_text(worst.distance, worst.tolerance)}."],
    )
