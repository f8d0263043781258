"""Why the weights diverge at a step whose gradients agree."""

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.causes.divergence import Cause, Mismatch, divergence, factor_text
from tracker.compare.measurements import Measurements, same_setting
from tracker.compare.tolerances import is_elementwise


def other_updates(mismatch: Mismatch) -> Finding:
    runs, multiples = mismatch.runs, mismatch.multiples
    changed: dict[str, tuple[object, object]] = {}
    for param in reversed(mismatch.params):
        changed |= runs.changed_settings(param, mismatch.at)
    reasons = [f"{key} is {theirs} instead of {ours}" for key, (ours, theirs) in changed.items()]
    kinds = [", ".join(sorted(run.optimizer_classes)) for run in (runs.candidate, runs.reference)]
    if kinds[0] != kinds[1]:
        reasons.append(f"the optimizer is {kinds[0]} instead of {kinds[1]}")
    if not changed and (found := _per_shard(mismatch)):
        return found
    advice = "Give both runs the same optimizer settings, parameter groups and schedule."
    if not reasons:
        advice = (
            "The optimizers' settings agree. Look for state that is shared or reset, a norm that "
            "the optimizer takes over a shard alone, or code that edits the weights between steps."
        )
    ratios = mismatch.ratios(multiples)
    if len(multiples) >= 0.8 * len(mismatch.params) and np.ptp(ratios) <= 0.05 * max(ratios):
        factor = float(np.median(ratios))
        reasons.insert(0, f"they are {factor_text(factor)} times the reference's")
        if not factor:
            reasons[0] = "the candidate leaves these weights as they were"
            advice = "Build the optimizer after the model is split, from all of its parameters."
    return mismatch.finding(
        Cause.UPDATES,
        f"At step {mismatch.step} the gradients agree, but the updates of {mismatch.named()} do "
        f"not{': ' if reasons else ''}{'; '.join(reasons)}.",
        advice,
        settings={key: list(values) for key, values in changed.items()},
    )


def _per_shard(mismatch: Mismatch) -> Finding | None:
    """A rule that needs the whole tensor, and just the tensors that only the candidate shards."""
    runs = mismatch.runs
    kinds = sorted(kind for kind in runs.candidate.optimizer_classes if not is_elementwise(kind))
    layouts = [(p.pair.alignment.reference, p.pair.alignment.candidate) for p in mismatch.params]
    is_split = all(len(b.replicas[0].ranks) > len(a.replicas[0].ranks) for a, b in layouts)
    is_still = not any(mismatch.ratios(mismatch.params))
    if not (kinds and is_split) or is_still or "by hand" in kinds:
        return None
    verb = "orthogonalises" if "muon" in kinds[0].lower() else "treats"
    return mismatch.finding(
        Cause.UPDATE_PER_SHARD,
        f"At step {mismatch.step} the gradients agree, but the updates of {mismatch.named()} do "
        f"not. The candidate shards these, so {kinds[0]} most likely {verb} each shard by itself.",
        "Gather each matrix, or all-reduce its norms, before the update is computed. Scale the "
        "update by the whole shape, and then apply each rank's part of it.",
    )


def partly_skipped(runs: Measurements) -> Finding | None:
    """The first step that only some of the candidate's ranks skip, while the reference's agree."""
    logs = runs.candidate.ranks
    for step in runs.candidate.curve_steps:
        if len(runs.candidate.overflows(step)) > 1 >= len(runs.reference.overflows(step)):
            skipping = [n for n, log in logs.items() if (at := log.curve.get(step)) and at.overflow]
            return divergence(
                Cause.UPDATES,
                f"At step {step} the gradient scaler skipped the update on "
                f"{phrases.ranks(skipping)} alone.",
                "All-reduce the overflow flag over every rank before deciding to skip.",
                step=step,
                ranks=skipping,
            )
    return None


def later_learning_rate(runs: Measurements, after: int) -> Finding | None:
    """A learning rate is logged at every step, so it can be compared where nothing else is."""
    for step in runs.reference.curve_steps:
        ours, theirs = (run.learning_rates(step) for run in (runs.reference, runs.candidate))
        # Once the losses have drifted apart, a schedule that follows them may rightly differ.
        if not (ours and theirs) or (runs.losses.gap(step) or 0) > runs.precision.tolerance:
            return None
        expected = [rate * runs.gradient_scale for rate in ours]
        odd = [r for r in theirs if not any(same_setting(r, rate) for rate in expected)]
        if odd and step > after:
            return divergence(
                Cause.UPDATES,
                f"At step {step} the learning rate is {odd[0]:.6g} instead of {expected[0]:.6g}.",
                "Give both runs the same schedule, and step it once per update on every rank.",
                step=step,
                ranks=runs.candidate.ranks,
                settings={"lr": [expected[0], odd[0]]},
            )
        if odd:
            return None  # it did no harm, so the first groups hold different parameters
    return None
