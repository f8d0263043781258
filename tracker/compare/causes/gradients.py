"""Why the gradients differ at a step, when the weights before it did not."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import add

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare import conditions
from tracker.compare.causes import clipping
from tracker.compare.causes.crossing import Crossing
from tracker.compare.causes.divergence import Cause, divergence, factor_text, named
from tracker.compare.causes.start import misplaced_shards
from tracker.compare.fitting import View
from tracker.compare.losses import backward_passes, counts
from tracker.compare.outputs import module_name
from tracker.compare.pieces import GRADIENTS
from tracker.compare.recording import Recording
from tracker.compare.sketch import distance
from tracker.compare.study import Study
from tracker.compare.tracks import Track

_SCALE_ADVICE = (
    "Make each step's gradient the mean over the global batch: divide once by the data-parallel "
    "ranks and once by the accumulation steps, and unscale any loss scale."
)


def scaled_gradients(crossing: Crossing) -> Finding | None:
    """Gradients that point the right way, which other data or masks would never give."""
    multiples = crossing.multiples
    judgeable = [track for track in crossing.tracks if track.can_be_multiple]
    if not multiples or len(multiples) < 0.8 * len(judgeable):
        return None
    ratios, step = crossing.ratios(multiples), crossing.step
    if not any(ratios):
        return crossing.finding(
            Cause.MISSING_GRADIENTS,
            f"At step {step} the candidate has no gradient for {crossing.named(multiples)}, and "
            "the reference has.",
            "Look for requires_grad=False, a detach(), or a collective or send that autograd "
            "cannot see through.",
            multiples,
        )
    factor = float(np.median(ratios))
    whose = "the gradients" if crossing.is_everywhere else f"the gradients of {crossing.named()}"
    spread = max(crossing.study.limits.strict[crossing.at], abs(factor - 1) / 100)
    if np.quantile(np.abs(np.array(ratios) / factor - 1), 0.8) > spread:
        times, why = f"{factor_text(min(ratios))} to {factor_text(max(ratios))}", ""
    else:
        factor, why = _explained(crossing.study, factor, spread)
        times = factor_text(factor)
    advice = _SCALE_ADVICE
    if not why and (of_clipping := clipping.advice(crossing)):
        advice = of_clipping
    elif not crossing.is_everywhere and _is_single(crossing.study):
        advice = "Look for a hook, a custom backward or a line that scales these gradients."
    elif not crossing.is_everywhere:
        advice = (
            "Look for an all-reduce that these gradients pass once too often, or a division that "
            "they miss: that of a replicated parameter needs no sum over tensor-parallel ranks."
        )
    summary = f"At step {step} {whose} are {times} times the reference's{why}."
    return crossing.finding(Cause.GRADIENT_SCALE, summary, advice, ratio=factor)


def _explained(study: Study, factor: float, spread: float) -> tuple[float, str]:
    """The count that a factor stands for, if it is one."""
    for run, whose in ((study.candidate, "the"), (study.reference, "the reference's")):
        meanings = {
            **dict.fromkeys(counts(run), "the ranks of a group times the backward passes"),
            **{n: "the size of a group of ranks" for n in counts(run) if run.world_size % n == 0},
            backward_passes(run): f"{whose} number of backward passes in a step",
            run.world_size: f"{whose} world size",
        }
        for count, meaning in meanings.items():
            for exact in (count, 1 / count):
                if count > 1 and abs(factor / exact - 1) <= spread:
                    return exact, f", and {count} is {meaning}"
    return factor, ""


def scaled_before_clipping(study: Study, at: int) -> Finding | None:
    """Clipping brings gradients of any scale to one norm, but takes the norm first."""
    step, factors = study.steps[at], []
    for later in study.steps[at : at + 3]:
        ours, theirs = (
            clipping.norms_before(run, later) for run in (study.reference, study.candidate)
        )
        if not (ours and theirs and all(ours)):
            return None
        factors += [norm / ours[0] * study.gradient_scale for norm in theirs]
    if clipping.limit(study, at) is None:
        return None  # nothing was clipped, so the norms differ only in the shards that they cover
    spread = 2 * study.precision.tolerance
    factor, why = _explained(study, factors[0], spread)
    if not why or max(abs(seen / factor - 1) for seen in factors) > spread:
        return None
    return divergence(
        Cause.GRADIENT_SCALE,
        f"At step {step} the gradients are {factor_text(factor)} times the reference's before "
        f"they are clipped{why}. Clipping hides this for as long as both runs reach its limit.",
        _SCALE_ADVICE,
        step=step,
        parameters=(n for t in study.tracks if t.pair.reference.learns for n in t.pair.names),
        ranks=study.candidate.ranks,
        ratio=factor,
    )


def _is_single(study: Study) -> bool:
    return study.reference.world_size == study.candidate.world_size == 1


def _uncleared(run: Recording, step: int) -> list[int]:
    return [found.rank for found in run.at(step) if found.event.get("carried")]


def other_gradients(crossing: Crossing) -> Finding:
    study, step = crossing.study, crossing.step
    if broken := [t for t in crossing.tracks if math.isinf(t.gradients.worst[crossing.at])]:
        return crossing.finding(
            Cause.NON_FINITE,
            f"At step {step} the gradients of {crossing.named(broken)} are not finite, and the "
            "reference's are.",
            "Run `tracker findings` on the candidate to see where the first such value arose.",
            broken,
        )
    loss_differs = study.limits.loss_differs[crossing.at]
    if (
        step == 1
        and loss_differs is not False
        and (found := misplaced_shards(study.matching.pairs))
    ):
        return found
    return _missing_parameters(crossing) or _unreduced(crossing) or _passes(crossing)


def _missing_parameters(crossing: Crossing) -> Finding | None:
    matching = crossing.study.matching
    for units, has, lacks in (
        (matching.only_reference, "reference", "candidate"),
        (matching.only_candidate, "candidate", "reference"),
    ):
        names = [unit.name for unit in units if unit.learns]
        if names and crossing.step <= 2:
            return divergence(
                Cause.MISSING_PARAMETERS,
                f"The {has} trains {named(names)}, which the {lacks} lacks or does not train, and "
                f"the gradients of the rest differ at step {crossing.step}.",
                "Check that every layer is on some stage and in its optimizer. If these only have "
                "other names, pair them with --map.",
                step=crossing.step,
                parameters=names,
                ranks=crossing.study.candidate.ranks,
            )
    return None


def _unreduced(crossing: Crossing) -> Finding | None:
    """Copies that each have a part of the gradient: their sum or their mean is the reference's."""
    found: dict[str, list[Track]] = {}
    for track in crossing.tracks:
        same = [t for t in crossing.study.tracks if t.pair.reference is track.pair.reference]
        copies = [c.sketch[GRADIENTS, crossing.at] for t in same for _, c in t.pair.fit.pairs]
        parts = list({copy.values.tobytes(): copy for copy in copies if copy.seen}.values())
        if len(parts) > 1:
            total, whole = reduce(add, parts), track.sketch[GRADIENTS, crossing.at]
            for word, share in (("sum", 1), ("mean", 1 / len(parts))):
                if distance(whole, total.times(share)) <= crossing.limit(track):
                    found.setdefault(word, []).append(track)
    for word, tracks in found.items():
        if len(tracks) < 0.8 * len(crossing.tracks):
            continue  # a missing all-reduce inside the backward pass, which spoils others too
        tied = len({track.pair.candidate.name for track in tracks}) > 1 and all(
            track.pair.reference.parameter.aliases for track in tracks
        )
        return crossing.finding(
            Cause.UNREDUCED_GRADIENTS,
            f"At step {crossing.step} each copy of {crossing.named(tracks)} has a gradient of its "
            f"own, and their {word} is the reference's."
            + " In the reference they are one tied tensor."
            * tied,
            f"All-reduce these gradients to their {word} over the ranks that hold a copy, before "
            "the optimizer steps.",
            tracks,
        )
    return None


def _passes(crossing: Crossing) -> Finding:
    """The forward pass or the backward pass."""
    study, step, at = crossing.study, crossing.step, crossing.at
    outputs = study.outputs(step, True, float(study.limits.strict[at]))
    module = outputs.first if outputs else None
    loss_differs = study.limits.loss_differs[at]
    details = list(_circumstances(crossing))
    if loss_differs or module is not None:
        return _forward(crossing, module, details)
    if crossing.is_everywhere and (loss_differs is None or not study.precision.is_full):
        return crossing.finding(
            Cause.GRADIENTS,
            f"At step {step} the gradients of {crossing.named()} differ on equal weights. The "
            "loss does not show whether the forward or the backward pass is the cause.",
            "Record both runs in float32, with `tracker run --module-outputs`.",
            details=details,
        )
    nearest = crossing.tracks[::-1]  # the backward pass reaches the last layers first
    cause = "the backward pass or the reduction of gradients is wrong"
    advice = (
        f"Look between {nearest[0].label} and the layers after it, for a missing all-reduce of an "
        "input's gradient or a wrong gradient sent between stages."
    )
    if _uncleared(study.candidate, step) and not _uncleared(study.reference, step):
        cause = "the candidate adds them to those of the step before"
        advice = "Call zero_grad between each step and the next backward pass."
    elif _is_single(study):
        cause = "the backward pass is wrong, or they are changed after it"
        advice = (
            f"Look between {nearest[0].label} and the layers after it, for a detach, a hook or a "
            "custom backward, and at what is done to the gradients before the step."
        )
    return crossing.finding(
        Cause.BACKWARD,
        f"At step {step} the gradients of {crossing.named(nearest)} differ, though the weights "
        f"{'' if loss_differs is None else 'and the loss '}agree: {cause}.",
        advice,
        nearest,
        details,
    )


def _forward(crossing: Crossing, module: str | None, details: list[str]) -> Finding:
    study, step = crossing.study, crossing.step
    data_seen = conditions.same_data(study.reference, study.candidate, step)
    ours, theirs = study.losses.reference.get(step), study.losses.candidate.get(step)
    what = "the outputs differ"
    if study.limits.loss_differs[crossing.at]:
        what = f"the loss is {theirs:.7g} against the reference's {ours:.7g},"
    summary = (
        f"At step {step} {what} on equal weights{' and data' if data_seen else ''}: the forward "
        "pass is wrong."
    )
    advice = "Record both runs with `tracker run --module-outputs` to name the module at fault."
    inside = []
    if module is not None:
        summary += f" The first module whose output differs is {module_name(module)}."
        advice = f"Check {module_name(module)}, and what is done to its input just before it."
        inside = [t for t in crossing.tracks if t.pair.names[0].startswith(f"{module}.")]
    elif all(
        rank.outputs for run in (study.reference, study.candidate) for rank in run.ranks.values()
    ):
        advice = "No module's output was seen to differ: check how the loss is computed from them."
    if not data_seen:
        details.append("The data could not be compared, and other data would look the same.")
    return crossing.finding(Cause.FORWARD, summary, advice, inside, details, module=module)


def _circumstances(crossing: Crossing) -> Iterator[str]:
    study, step = crossing.study, crossing.step
    if ranks := _uncleared(study.candidate, step):
        yield f"On {phrases.ranks(ranks)} the gradients of the step before were not cleared."
    norms = [t for t in study.tracks if t.pair.candidate.parameter.module.startswith("BatchNorm")]
    is_split = study.candidate.world_size * backward_passes(study.candidate) > 1
    if norms and is_split and study.limits.loss_differs[crossing.at] is not False:
        yield (
            "BatchNorm takes its statistics from each rank's or micro-batch's own samples. If the "
            "batch is split, use SyncBatchNorm or put those layers in eval mode."
        )
    for view in (View.TRANSPOSED, View.ROWS_MIXED, View.COLUMNS_MIXED):
        pairs = (p for p in study.matching.pairs if not p.reference.is_constant)
        if names := [pair.candidate.name for pair in pairs if pair.fit.view is view]:
            yield f"The candidate holds {named(names)} {view.value}; check that this is meant."
    zeros = [p.names[0] for p in study.matching.pairs if not p.reference.norms.any()]
    if step == 2 and zeros and study.limits.loss_differs[crossing.at]:
        yield f"Step 1 could not show a misuse of what began as zeros: {named(zeros)}."
