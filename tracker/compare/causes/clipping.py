"""What gradient clipping did at a step, as the norms before and after it show."""

import math

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare import conditions
from tracker.compare.causes.crossing import Crossing
from tracker.compare.causes.divergence import Cause, factor_text
from tracker.compare.pieces import GRADIENTS, stored_records
from tracker.compare.recording import Recording
from tracker.compare.study import Study

OVER_ALL_SHARDS = "Clip by the norm over all shards and stages, with each copy counted once."
_NEAR = 5e-3  # clipping reaches its limit this nearly, even in bfloat16
_EXACT = 1e-4


def norms_before(run: Recording, step: int) -> list[float]:
    """Each rank's, as torch's or a framework's clipping took it."""
    events = (found.event for found in run.at(step))
    return [float(e["grad_norm"]) for e in events if e.get("clipped") and not e.get("partial_norm")]


def whole_norms(study: Study, at: int) -> tuple[float, float]:
    """Of all the gradients at the update: the reference's, then the candidate's."""
    sides = {track.pair.reference: track.pair.fit.pairs[0] for track in study.tracks}.values()
    return (
        math.hypot(*(ours[GRADIENTS, at].norm() for ours, _ in sides)),
        math.hypot(*(copy.sketch[GRADIENTS, at].norm() for _, copy in sides)),
    )


def _rank_norms(run: Recording, step: int) -> list[float]:
    """Of the gradients that each rank holds at the update."""
    packed = (found.event.get("gradient_sketches", "") for found in run.at(step))
    return [math.hypot(*stored_records(own)[1][:, 0]) for own in packed]


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_NEAR)


def limit(study: Study, at: int) -> float | None:
    """The norm to which the reference clipped this step's gradients, if it did."""
    norm = whole_norms(study, at)[0]
    if before := norms_before(study.reference, study.steps[at]):
        return norm if max(before) > norm and not _is_near(max(before), norm) else None
    # Clipping by hand shows only as a norm that stays the same.
    others = (whole_norms(study, n)[0] for n in (at - 1, at + 1) if 0 < n < len(study.steps))
    return norm if norm and any(math.isclose(norm, n, rel_tol=_EXACT) for n in others) else None


def _is_on_equal_terms(crossing: Crossing) -> bool:
    study = crossing.study
    if (loss_differs := study.limits.loss_differs[crossing.at]) is not None:
        return not loss_differs
    return conditions.same_data(study.reference, study.candidate, crossing.step) is not False


def by_shards(crossing: Crossing) -> Finding | None:
    """Each rank kept its own part within the limit, so that the whole is beyond it."""
    study, step = crossing.study, crossing.step
    if not _is_on_equal_terms(crossing) or (allowed := limit(study, crossing.at)) is None:
        return None
    whole, own = whole_norms(study, crossing.at)[1], _rank_norms(study.candidate, step)
    if whole <= allowed * (1 + _NEAR) or not _is_near(max(own), allowed):
        return None
    details = []
    ours, theirs = (norms_before(run, step) for run in (study.reference, study.candidate))
    if ours and len(theirs) == len(own):
        ranks = (found.rank for found in study.candidate.at(step))
        told = [f"{norm:.3g} on rank {rank}" for rank, norm in zip(ranks, theirs, strict=True)]
        details = [f"Before clipping, the norm is {phrases.listed(told)}, against {ours[0]:.3g}."]
    return crossing.finding(
        Cause.GRADIENT_SCALE,
        f"At step {step} each rank of the candidate clips by the norm of its own part of the "
        f"gradients. Together they have a norm of {whole:.3g}, where the reference clips to "
        f"{allowed:.3g}.",
        OVER_ALL_SHARDS,
        details=details,
        ratio=whole / allowed,
    )


def passed_on(crossing: Crossing) -> Finding | None:
    """Clipping that is right spreads an error in a few gradients over all, as one factor."""
    study, step, at = crossing.study, crossing.step, crossing.at
    ours, theirs = (norms_before(run, step) for run in (study.reference, study.candidate))
    if not (ours and theirs and min(theirs) > 0 and _is_on_equal_terms(crossing)):
        return None
    if limit(study, at) is None or not _is_near(*whole_norms(study, at)):
        return None
    factor, multiples = ours[0] / theirs[0], crossing.multiples
    ratios = dict(zip(multiples, crossing.ratios(multiples), strict=True))
    spread = study.limits.strict[at]
    odd = [
        track
        for track in reversed(crossing.tracks)
        if (track.can_be_multiple and track not in ratios)
        or abs(track.gradients.ratio(at) / factor - 1) > spread
    ]
    if not odd or len(odd) == len(crossing.tracks):
        return None
    cause, how = Cause.BACKWARD, "differ"
    own = [ratios[track] / factor for track in odd if track in ratios]
    if len(own) == len(odd) and math.isclose(min(own), max(own), rel_tol=_NEAR):
        cause, how = Cause.GRADIENT_SCALE, f"are {factor_text(own[0])} times the reference's"
    return crossing.finding(
        cause,
        f"At step {step} the gradients of {crossing.named(odd)} {how} before they are clipped. "
        f"Clipping then makes all others {factor_text(factor)} times the reference's.",
        f"Look at how the gradient of {odd[0].label} is computed and reduced.",
        odd,
    )


def advice(crossing: Crossing) -> str | None:
    """For gradients of another scale, if clipping is seen to have set it in either run."""
    study, step = crossing.study, crossing.step
    ours, whole = whole_norms(study, crossing.at)
    before, own = norms_before(study.candidate, step), _rank_norms(study.candidate, step)
    unscaled = (any(_is_near(norm, after) for after in (whole, *own)) for norm in before)
    if _is_near(ours, whole) or (all(unscaled) and limit(study, crossing.at) is None):
        return None
    if before and not _is_near(max(own), whole):
        return f"{OVER_ALL_SHARDS} Give both runs the same max_norm."
    return "Clip in both runs or in neither, and to the same max_norm."
