"""Why the weights part at a step whose gradients agree."""

from collections.abc import Iterator

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare import optimizers
from tracker.compare.causes.crossing import Crossing
from tracker.compare.causes.divergence import Cause, divergence, factor_text
from tracker.compare.study import Study


def other_updates(crossing: Crossing) -> Finding:
    study, multiples = crossing.study, crossing.multiples
    changed: dict[str, tuple[object, object]] = {}
    for track in reversed(crossing.tracks):
        changed |= study.changed_settings(track, crossing.at)
    told = [f"{key} is {theirs} against {ours}" for key, (ours, theirs) in changed.items()]
    kinds = [", ".join(sorted(optimizers.kinds(run))) for run in (study.candidate, study.reference)]
    if kinds[0] != kinds[1]:
        told.append(f"the optimizer is {kinds[0]} against {kinds[1]}")
    advice = "Give both runs the same optimizer settings, parameter groups and schedule."
    if not told:
        advice = (
            "The optimizers' settings agree. Look for state that is shared or reset, a norm that "
            "the optimizer takes over a shard alone, or code that edits the weights between steps."
        )
    ratios = crossing.ratios(multiples)
    if len(multiples) >= 0.8 * len(crossing.tracks) and np.ptp(ratios) <= 0.05 * max(ratios):
        factor = float(np.median(ratios))
        told.insert(0, f"they are {factor_text(factor)} times the reference's")
        if not factor:
            told[0] = "the candidate leaves these weights as they were"
            advice = "Build the optimizer after the model is split, from all of its parameters."
    return crossing.finding(
        Cause.UPDATES,
        f"At step {crossing.step} the gradients agree, but the updates of {crossing.named()} do "
        f"not{': ' if told else ''}{'; '.join(told)}.",
        advice,
        settings={key: list(values) for key, values in changed.items()},
    )


def half_skipped(study: Study) -> Iterator[tuple[int, Finding]]:
    """The first step that only some of the candidate's ranks skip, while the reference's agree."""
    logs = study.candidate.ranks
    for step in study.candidate.curve_steps:
        ours, theirs = (
            set(run.curve("overflow", step)) for run in (study.reference, study.candidate)
        )
        if len(theirs) > 1 >= len(ours):
            skipping = [n for n, log in logs.items() if log.curve.get(step, {}).get("overflow")]
            finding = divergence(
                Cause.UPDATES,
                f"At step {step} the gradient scaler skipped the update on "
                f"{phrases.ranks(skipping)} alone.",
                "All-reduce the overflow flag over every rank before deciding to skip.",
                step=step,
                ranks=skipping,
            )
            yield step, finding
            return


def later_rate(study: Study, after: int) -> Finding | None:
    """A learning rate is logged at every step, so it can be compared where nothing else is."""
    for step in study.reference.curve_steps:
        ours, theirs = (run.curve("lr", step) for run in (study.reference, study.candidate))
        # Once the losses have drifted apart, a schedule that follows them may rightly differ.
        if not (ours and theirs) or (study.losses.gap(step) or 0) > study.precision.tolerance:
            return None
        expected = [rate * study.gradient_scale for rate in ours]
        odd = [r for r in theirs if not any(optimizers.is_same(r, rate) for rate in expected)]
        if odd and step > after:
            return divergence(
                Cause.UPDATES,
                f"At step {step} the updates differ: lr is {odd[0]:.6g} against {expected[0]:.6g}.",
                "Give both runs the same schedule, and step it once per update on every rank.",
                step=step,
                ranks=study.candidate.ranks,
            )
        if odd:
            return None  # it did no harm, so the first groups hold different parameters
    return None
