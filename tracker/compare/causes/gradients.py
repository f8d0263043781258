"""Why the gradients differ at a step, when the weights before it did not."""

import math
from collections.abc import Iterator

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.alignment import Transform
from tracker.compare.causes import clipping
from tracker.compare.causes.divergence import Cause, Mismatch, divergence, factor_text, named
from tracker.compare.causes.initial_weights import misplaced_shards
from tracker.compare.experts import is_expert
from tracker.compare.measurements import Measurements
from tracker.compare.outputs import module_name
from tracker.compare.recording import Recording

_SCALE_ADVICE = (
    "Make each step's gradient the mean over the global batch: divide once by the data-parallel "
    "ranks and once by the accumulation steps, and unscale any loss scale."
)


def scaled_gradients(mismatch: Mismatch) -> Finding | None:
    """Gradients that point the right way, which other data or masks would never give."""
    multiples = mismatch.multiples
    judgeable = [param for param in mismatch.params if param.sketch.can_be_multiple]
    if not multiples or len(multiples) < 0.8 * len(judgeable):
        return None
    ratios, step = mismatch.ratios(multiples), mismatch.step
    if not any(ratios):
        return mismatch.finding(
            Cause.MISSING_GRADIENTS,
            f"At step {step} the candidate has no gradient for {mismatch.named(multiples)}, and "
            "the reference has.",
            "Look for requires_grad=False, a detach(), or a collective or send that autograd "
            "cannot see through.",
            multiples,
        )
    factor = float(np.median(ratios))
    whose = "the gradients" if mismatch.is_everywhere else f"the gradients of {mismatch.named()}"
    spread = max(mismatch.runs.tolerances.strict[mismatch.at], abs(factor - 1) / 100)
    if np.quantile(np.abs(np.array(ratios) / factor - 1), 0.8) > spread:
        times, why = f"{factor_text(min(ratios))} to {factor_text(max(ratios))}", ""
    else:
        factor, why = _explained(mismatch.runs, factor, spread)
        times = factor_text(factor)
    if not why and mismatch.is_everywhere and (before := _before_clipping(mismatch, spread)):
        factor, why = before
        times, why = factor_text(factor), f" before they are clipped{why}"
    advice = _SCALE_ADVICE
    if of_clipping := None if why else clipping.advice(mismatch):
        advice = of_clipping
    elif not mismatch.is_everywhere and _is_single(mismatch.runs):
        advice = "Look for a hook, a custom backward or a line that scales these gradients."
    elif all(is_expert(param.pair.candidate) for param in mismatch.params):
        advice = (
            "An expert's gradient is a sum over the ranks whose tokens it saw. Divide it once by "
            "the number of data-parallel ranks, as DDP does for the rest."
        )
    elif not mismatch.is_everywhere:
        advice = (
            "Look for an all-reduce that these gradients pass once too often, or a division that "
            "they miss: that of a replicated parameter needs no sum over tensor-parallel ranks."
        )
    summary = f"At step {step} {whose} are {times} times the reference's{why}."
    clipped = "differs" if of_clipping else None
    return mismatch.finding(Cause.GRADIENT_SCALE, summary, advice, ratio=factor, clipping=clipped)


def _before_clipping(mismatch: Mismatch, spread: float) -> tuple[float, str] | None:
    """The count by which the unclipped norms differ, as when only one run reaches the limit."""
    ours, theirs = (
        clipping.norms_before(run, mismatch.step) for run in mismatch.runs.sides.values()
    )
    if not (ours and theirs and ours[0]) or np.ptp(theirs) > spread * theirs[0]:
        return None
    factor, why = _explained(mismatch.runs, theirs[0] / ours[0], spread)
    return (factor, why) if why else None


def _explained(runs: Measurements, factor: float, spread: float) -> tuple[float, str]:
    """The count that a factor stands for, if it is one."""
    for run, whose in ((runs.candidate, "the"), (runs.reference, "the reference's")):
        meanings = {
            **dict.fromkeys(run.divisors, "the ranks of a group times the backward passes"),
            **{n: "the size of a group of ranks" for n in run.divisors if run.world_size % n == 0},
            run.backward_passes: f"{whose} number of backward passes in a step",
            run.world_size: f"{whose} world size",
        }
        for count, meaning in meanings.items():
            for exact in (count, 1 / count):
                if count > 1 and abs(factor / exact - 1) <= spread:
                    return exact, f", and {count} is {meaning}"
    return factor, ""


def scaled_before_clipping(runs: Measurements, at: int) -> Finding | None:
    """Clipping brings gradients of any scale to one norm, but takes the norm first."""
    step, factors = runs.steps[at], []
    for later in runs.steps[at : at + 3]:
        ours, theirs = (clipping.norms_before(run, later) for run in runs.sides.values())
        if not (ours and theirs and all(ours)):
            return None
        factors += [norm / ours[0] * runs.gradient_scale for norm in theirs]
    if clipping.limit(runs, at) is None:
        return None  # nothing was clipped, so the norms differ only in the shards that they cover
    spread = 2 * runs.precision.tolerance
    factor, why = _explained(runs, factors[0], spread)
    if not why or max(abs(seen / factor - 1) for seen in factors) > spread:
        return None
    return divergence(
        Cause.GRADIENT_SCALE,
        f"At step {step} the gradients are {factor_text(factor)} times the reference's before "
        f"they are clipped{why}. Clipping hides this for as long as both runs reach its limit.",
        _SCALE_ADVICE,
        step=step,
        parameters=(n for p in runs.trained for n in p.pair.names),
        ranks=runs.candidate.ranks,
        ratio=factor,
        clipping="hides_it",
    )


def _is_single(runs: Measurements) -> bool:
    return runs.reference.world_size == runs.candidate.world_size == 1


def _stale_ranks(run: Recording, step: int) -> list[int]:
    return [found.rank for found in run.at(step) if found.event.carried]


def other_gradients(mismatch: Mismatch) -> Finding:
    runs, step = mismatch.runs, mismatch.step
    if broken := [p for p in mismatch.params if math.isinf(p.gradients.worst[mismatch.at])]:
        return mismatch.finding(
            Cause.NON_FINITE,
            f"At step {step} the gradients of {mismatch.named(broken)} are not finite, and the "
            "reference's are.",
            "Run `tracker findings` on the candidate to see where the first such value arose.",
            broken,
        )
    loss_differs = runs.tolerances.loss_differs[mismatch.at]
    if step == 1 and loss_differs is not False and (found := misplaced_shards(runs.matching.pairs)):
        return found
    return _missing_parameters(mismatch) or _forward_or_backward(mismatch)


def _missing_parameters(mismatch: Mismatch) -> Finding | None:
    matching = mismatch.runs.matching
    for params, has, lacks in (
        (matching.only_reference, "reference", "candidate"),
        (matching.only_candidate, "candidate", "reference"),
    ):
        names = [param.name for param in params if param.has_grad]
        if names and mismatch.step <= 2:
            return divergence(
                Cause.MISSING_PARAMETERS,
                f"The {has} trains {named(names)}, which the {lacks} lacks or does not train, and "
                f"the gradients of the rest differ at step {mismatch.step}.",
                "Check that every layer is on some stage and in its optimizer. If these only have "
                "other names, pair them with --map.",
                step=mismatch.step,
                parameters=names,
                ranks=mismatch.runs.candidate.ranks,
            )
    return None


def _forward_or_backward(mismatch: Mismatch) -> Finding:
    runs, step, at = mismatch.runs, mismatch.step, mismatch.at
    outputs = runs.outputs(step, True, float(runs.tolerances.strict[at]))
    module = outputs.first if outputs else None
    loss_differs = runs.tolerances.loss_differs[at]
    details = list(_hints(mismatch))
    if loss_differs or module is not None:
        return _forward(mismatch, module, details)
    if mismatch.is_everywhere and (loss_differs is None or not runs.precision.is_float32):
        return mismatch.finding(
            Cause.GRADIENTS,
            f"At step {step} the gradients of {mismatch.named()} differ on equal weights. The "
            "loss does not show whether the forward or the backward pass is the cause.",
            "Record both runs in float32, with `tracker run --module-outputs`.",
            details=details,
        )
    nearest = mismatch.params[::-1]  # the backward pass reaches the last layers first
    cause = "the backward pass or the reduction of gradients is wrong"
    advice = (
        f"Look between {nearest[0].label} and the layers after it, for a missing all-reduce of an "
        "input's gradient or a wrong gradient sent between stages."
    )
    if stale := bool(_stale_ranks(runs.candidate, step)) and not _stale_ranks(runs.reference, step):
        cause = "the candidate adds them to those of the step before"
        advice = "Call zero_grad between each step and the next backward pass."
    elif _is_single(runs):
        cause = "the backward pass is wrong, or they are changed after it"
        advice = (
            f"Look between {nearest[0].label} and the layers after it, for a detach, a hook or a "
            "custom backward, and at what is done to the gradients before the step."
        )
    return mismatch.finding(
        Cause.BACKWARD,
        f"At step {step} the gradients of {mismatch.named(nearest)} differ, though the weights "
        f"{'' if loss_differs is None else 'and the loss '}agree: {cause}.",
        advice,
        nearest,
        details,
        stale_gradients=stale,
    )


def _forward(mismatch: Mismatch, module: str | None, details: list[str]) -> Finding:
    runs, step = mismatch.runs, mismatch.step
    data_seen = runs.same_data(step)
    ours, theirs = runs.losses.reference.get(step), runs.losses.candidate.get(step)
    what = "the outputs differ"
    if runs.tolerances.loss_differs[mismatch.at]:
        what = f"the loss is {theirs:.7g} instead of {ours:.7g},"
    summary = (
        f"At step {step} {what} on equal weights{' and data' if data_seen else ''}: the forward "
        "pass is wrong."
    )
    advice = "Record both runs with `tracker run --module-outputs` to name the module at fault."
    inside = []
    if module is not None:
        summary += f" The first module whose output differs is {module_name(module)}."
        advice = f"Check {module_name(module)}, and what is done to its input just before it."
        inside = [p for p in mismatch.params if p.pair.names[0].startswith(f"{module}.")]
    elif all(rank.outputs for run in runs.sides.values() for rank in run.ranks.values()):
        advice = "No module's output was seen to differ: check how the loss is computed from them."
    if not data_seen:
        details.append("The data could not be compared, and other data would look the same.")
    return mismatch.finding(Cause.FORWARD, summary, advice, inside, details, module=module)


def _hints(mismatch: Mismatch) -> Iterator[str]:
    runs, step = mismatch.runs, mismatch.step
    if ranks := _stale_ranks(runs.candidate, step):
        yield f"On {phrases.ranks(ranks)} the gradients of the step before were not cleared."
    norms = [p for p in runs.params if p.pair.candidate.row.module.startswith("BatchNorm")]
    is_split = runs.candidate.world_size * runs.candidate.backward_passes > 1
    if norms and is_split and runs.tolerances.loss_differs[mismatch.at] is not False:
        yield (
            "BatchNorm takes its statistics from each rank's or micro-batch's own samples. If the "
            "batch is split, use SyncBatchNorm or put those layers in eval mode."
        )
    for transform in (Transform.TRANSPOSED, Transform.ROWS_MIXED, Transform.COLUMNS_MIXED):
        pairs = (p for p in runs.matching.pairs if not p.reference.is_constant)
        if names := [p.candidate.name for p in pairs if p.alignment.transform is transform]:
            yield f"The candidate holds {named(names)} {transform.value}; check that this is meant."
    zeros = [p.names[0] for p in runs.matching.pairs if not p.reference.norms.any()]
    if step == 2 and zeros and runs.tolerances.loss_differs[mismatch.at]:
        yield f"Step 1 could not show a misuse of what began as zeros: {named(zeros)}."
