"""What gradient clipping did at a step, as the norms before and after it show."""

import math

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.causes.divergence import Cause, Mismatch, factor_text
from tracker.compare.measurements import Measurements
from tracker.compare.recording import Recording
from tracker.compare.shards import GRADIENTS
from tracker.compare.sketch import stored_records

OVER_ALL_SHARDS = "Clip by the norm over all shards and stages, with each replica counted once."
_NEAR = 5e-3  # clipping reaches its limit this nearly, even in bfloat16
_EXACT = 1e-4


def norms_before(run: Recording, step: int) -> list[float]:
    """Each rank's, as torch's or a framework's clipping took it."""
    events = (s.event for s in run.at(step) if s.event.clipped and not s.event.partial_norm)
    return [event.grad_norm for event in events if event.grad_norm is not None]


def whole_norms(runs: Measurements, at: int) -> tuple[float, float]:
    """Of all the gradients at the update: the reference's, then the candidate's."""
    sides = {param.pair.reference: param.pair.alignment.pairs[0] for param in runs.params}.values()
    return (
        math.hypot(*(ours[GRADIENTS, at].norm() for ours, _ in sides)),
        math.hypot(*(replica.sketch[GRADIENTS, at].norm() for _, replica in sides)),
    )


def _rank_norms(run: Recording, step: int) -> list[float]:
    """Of the gradients that each rank holds at the update."""
    packed = (found.event.gradient_sketches for found in run.at(step))
    return [math.hypot(*stored_records(own)[1][:, 0]) for own in packed]


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_NEAR)


def limit(runs: Measurements, at: int) -> float | None:
    """The norm to which the reference clipped this step's gradients, if it did."""
    norm = whole_norms(runs, at)[0]
    if before := norms_before(runs.reference, runs.steps[at]):
        return norm if max(before) > norm and not _is_near(max(before), norm) else None
    # Clipping by hand shows only as a norm that stays the same.
    others = (whole_norms(runs, n)[0] for n in (at - 1, at + 1) if 0 < n < len(runs.steps))
    return norm if norm and any(math.isclose(norm, n, rel_tol=_EXACT) for n in others) else None


def hidden_ratio(runs: Measurements, at: int) -> float:
    """The candidate's gradient norm over the reference's, where both were clipped to one norm."""
    ours, theirs = (norms_before(run, runs.steps[at]) for run in runs.sides.values())
    if not (ours and theirs and limit(runs, at) and _is_near(*whole_norms(runs, at))):
        return 1.0
    return theirs[0] / ours[0] * runs.gradient_scale


def _same_inputs(mismatch: Mismatch) -> bool:
    runs = mismatch.runs
    if (loss_differs := runs.tolerances.loss_differs[mismatch.at]) is not None:
        return not loss_differs
    return runs.same_data(mismatch.step) is not False


def clipped_per_rank(mismatch: Mismatch) -> Finding | None:
    """Each rank kept its own part within the limit, so that the whole exceeds it."""
    runs, step = mismatch.runs, mismatch.step
    if not _same_inputs(mismatch) or (allowed := limit(runs, mismatch.at)) is None:
        return None
    whole, own = whole_norms(runs, mismatch.at)[1], _rank_norms(runs.candidate, step)
    if whole <= allowed * (1 + _NEAR) or not _is_near(max(own), allowed):
        return None
    details = []
    ours, theirs = (norms_before(run, step) for run in runs.sides.values())
    if ours and len(theirs) == len(own):
        ranks = (found.rank for found in runs.candidate.at(step))
        text = [f"{norm:.3g} on rank {rank}" for rank, norm in zip(ranks, theirs, strict=True)]
        details = [f"Unclipped norms: {phrases.listed(text)}; {ours[0]:.3g} in the reference."]
    return mismatch.finding(
        Cause.GRADIENT_SCALE,
        f"At step {step} each rank of the candidate clips by the norm of its own gradient "
        f"shards. Together they have a norm of {whole:.3g}, where the reference clips to "
        f"{allowed:.3g}.",
        OVER_ALL_SHARDS,
        details=details,
        ratio=whole / allowed,
        clipping="per_rank",
    )


def spread_by_clipping(mismatch: Mismatch) -> Finding | None:
    """Clipping that is right spreads an error in a few gradients over all, as one factor."""
    runs, step, at = mismatch.runs, mismatch.step, mismatch.at
    ours, theirs = (norms_before(run, step) for run in runs.sides.values())
    if not (ours and theirs and min(*ours, *theirs) > 0 and _same_inputs(mismatch)):
        return None
    wholes = whole_norms(runs, at)
    is_unclipped = _is_near(wholes[0], ours[0]), _is_near(wholes[1], theirs[0])
    if all(is_unclipped) or not (any(is_unclipped) or _is_near(*wholes)) or not all(wholes):
        return None
    factor, multiples = wholes[1] / theirs[0] * ours[0] / wholes[0], mismatch.multiples
    ratios = dict(zip(multiples, mismatch.ratios(multiples), strict=True))
    spread = runs.tolerances.strict[at]
    odd = [
        param
        for param in reversed(mismatch.params)
        if (param.sketch.can_be_multiple and param not in ratios)
        or abs(param.gradients.ratio(at) / factor - 1) > spread
    ]
    if not odd or len(odd) == len(mismatch.params):
        return None
    cause, how = Cause.BACKWARD, "differ"
    own = [ratios[param] / factor for param in odd if param in ratios]
    if len(own) == len(odd) and math.isclose(min(own), max(own), rel_tol=_NEAR):
        cause, how = Cause.GRADIENT_SCALE, f"are {factor_text(own[0])} times the reference's"
    return mismatch.finding(
        cause,
        f"At step {step} the gradients of {mismatch.named(odd)} {how} before they are clipped. "
        f"Clipping then makes all others {factor_text(factor)} times the reference's.",
        f"Look at how the gradient of {odd[0].label} is computed and reduced.",
        odd,
        clipping="spreads_it",
    )


def advice(mismatch: Mismatch) -> str | None:
    """For gradients of another scale, if clipping is seen to have set it in either run."""
    runs, step = mismatch.runs, mismatch.step
    ours, whole = whole_norms(runs, mismatch.at)
    before, own = norms_before(runs.candidate, step), _rank_norms(runs.candidate, step)
    unscaled = (any(_is_near(norm, after) for after in (whole, *own)) for norm in before)
    if _is_near(ours, whole) or (all(unscaled) and limit(runs, mismatch.at) is None):
        return None
    if before and not _is_near(max(own), whole):
        return f"{OVER_ALL_SHARDS} Give both runs the same max_norm."
    return "Clip in both runs or in neither, and to the same max_norm."
