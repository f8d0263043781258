"""Weighs what was measured: initial weights first, then each step, then how much was seen."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare.buffers import buffers_in_training, differing_buffers
from tracker.compare.causes import clipping, gradients, reduction, small_scale, state, updates
from tracker.compare.causes.divergence import Cause, Mismatch, divergence
from tracker.compare.causes.initial_weights import initial_weight_findings
from tracker.compare.causes.resumes import Resume
from tracker.compare.inconclusive import (
    Inconclusive,
    missing_ranks,
    other_data,
    other_masks,
    too_little_evidence,
    unchecked_resume,
    unfinished_runs,
    unplaced_resume,
    unusable_runs,
)
from tracker.compare.measurements import Measurements
from tracker.compare.outputs import evaluated_steps, module_name
from tracker.compare.result import Quantity, Verdict, difference_text

_AFTER_AN_UPDATE = 4  # times the tolerance of the step before

_Difference = tuple[float | None, Finding | Inconclusive | None]  # and its step


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    summary: str
    advice: str = ""
    findings: tuple[Finding, ...] = ()
    through: int = 0  # the last step that the verdict rests on
    reason: str | None = None
    is_exact: bool = False  # the weights are equal to the bit


def judge(runs: Measurements, is_last: bool = True) -> Judgement:
    """Of runs from their start. Unless `is_last`, the candidate goes on after a resume."""
    if not (runs.reference.steps or runs.candidate.steps) and (of_outputs := _judge_outputs(runs)):
        return of_outputs
    if why := next(unusable_runs(runs), None):
        return _inconclusive(why)
    if findings := tuple(initial_weight_findings(runs.matching)):
        return _inconclusive(why) if (why := unplaced_resume(runs)) else _diverged(*findings)
    start = f"The runs match: {phrases.count(len(runs.params), 'parameter')} start equal, and their"
    return _judge_steps(runs, _first_difference(runs), start, is_last)


def judge_resumed(resume: Resume, is_last: bool) -> Judgement:
    runs, start = resume.runs, f"After the resume at step {resume.start} the"
    if why := next(missing_ranks(runs), None):
        return _inconclusive(why)
    if exact := resume.exact_steps:
        limits = dict.fromkeys(exact, runs.precision.tolerance)
        if buffers := state.other_buffers(list(differing_buffers(runs, limits, True))):
            return _diverged(buffers)
        if is_last and (why := next(unfinished_runs(runs), None)):
            return _inconclusive(why, exact[-1])
        summary = f"{start} weights are equal to the bit, up to step {exact[-1]}."
        return Judgement(Verdict.MATCH, summary, through=exact[-1], is_exact=True)
    step, found = first = _first_difference(runs) if runs.params else (None, None)
    in_updates = isinstance(found, Finding) and _is_of_the_optimizer(found)
    if lost := resume.finding(None if step is None else int(step), in_updates):
        return _diverged(lost)
    if why := next(unchecked_resume(runs), None):
        return _inconclusive(why, resume.start)
    return _judge_steps(runs, first, start, is_last)


def _is_of_the_optimizer(finding: Finding) -> bool:
    causes = Cause.UPDATES, Cause.OPTIMIZER_STATE
    return finding.evidence["cause"] in causes and not finding.evidence.get("settings")


def _first_difference(runs: Measurements) -> _Difference:
    found_at: list[_Difference] = [*_in_training(runs), *_in_evaluation(runs)]
    others = updates.partly_skipped(runs), small_scale.finding(runs)
    found_at += [(other.step, other) for other in others if other]
    differences = buffers_in_training(runs)
    # A constant that differs is a cause of what else differs at that step; a statistic, an effect.
    if buffers := state.other_buffers([one for one in differences if one.is_constant]):
        found_at.insert(0, (buffers.step, buffers))
    if buffers := state.other_buffers(differences):
        found_at.append((buffers.step, buffers))
    return min(found_at, key=lambda found: found[0] or 0, default=(None, None))


def _judge_steps(runs: Measurements, first: _Difference, start: str, is_last: bool) -> Judgement:
    """`start` begins the sentence that tells of a match."""
    step, found = first
    last = runs.steps[runs.judged[-1]] if runs.judged else runs.start
    if isinstance(found, Inconclusive):
        return _inconclusive(found, int(step or 1) - 1)
    if found := found or updates.later_learning_rate(runs, last):
        return _diverged(found)
    if is_last and (why := next(chain(unfinished_runs(runs), too_little_evidence(runs)), None)):
        return _inconclusive(why, last)
    steps = phrases.spans(runs.steps[at] for at in runs.judged)
    agreed = f"gradients and updates agree within {runs.precision.dtype} rounding at steps {steps}"
    return Judgement(Verdict.MATCH, f"{start} {agreed}." if steps else "", through=last)


def _diverged(first: Finding, *others: Finding) -> Judgement:
    return Judgement(
        Verdict.DIVERGED, first.summary, first.advice, (first, *others), first.step or 0
    )


def _inconclusive(why: Inconclusive, through: int = 0) -> Judgement:
    return Judgement(Verdict.INCONCLUSIVE, why.summary, why.advice, (), through, why.reason)


def _in_training(runs: Measurements) -> Iterator[tuple[int, Finding | Inconclusive]]:
    """The first step that exceeds its tolerance, if there is one."""
    for at in runs.judged:
        step, mismatch = runs.steps[at], Mismatch(runs, Quantity.GRADIENTS, at)
        found: Finding | Inconclusive | None = None
        if mismatch.params:
            found = (
                reduction.unreduced_gradients(mismatch)
                or clipping.clipped_per_rank(mismatch)
                or clipping.spread_by_clipping(mismatch)
                or gradients.scaled_gradients(mismatch)
                or other_data(runs, step)
                or other_masks(runs, step)
                or gradients.other_gradients(mismatch)
            )
        elif at == runs.judged[0]:
            found = gradients.scaled_before_clipping(runs, at)
        if found is None and (mismatch := Mismatch(runs, Quantity.MOMENTS, at)).params:
            found = state.other_moments(mismatch)
        if found is None and (mismatch := Mismatch(runs, Quantity.UPDATES, at)).params:
            found = updates.other_updates(mismatch)
        if found is not None:
            yield step, found
            return


def _in_evaluation(runs: Measurements) -> Iterator[tuple[float, Finding]]:
    tolerances = {1: runs.precision.tolerance}
    for at in runs.judged:
        tolerances[runs.steps[at] + 1] = _AFTER_AN_UPDATE * float(runs.tolerances.strict[at])
    for step in sorted(evaluated_steps(runs.reference) & tolerances.keys()):
        if finding := _evaluation_finding(runs, step, False, tolerances[step]):
            yield step + 0.5, finding  # the same step's training says more, if it differs too


def _evaluation_finding(
    runs: Measurements, step: int, training: bool, limit: float
) -> Finding | None:
    outputs = runs.outputs(step, training, limit)
    if outputs is None or outputs.first is None or not outputs.is_comparable:
        return None
    module, name = outputs.first, module_name(outputs.first)
    names = (name for pair in runs.matching.pairs for name in pair.names)
    when = f"after step {step - 1}" if step > 1 else "before any update"
    return divergence(
        Cause.FORWARD,
        f"In evaluation {when}, the outputs differ on equal data. The first module whose output "
        f"differs is {name}.",
        f"Check {name}: its weights and buffers, its mode, and what is done to its input.",
        step=step - 1,
        parameters=(name for name in names if name.startswith(f"{module}.")),
        ranks=runs.candidate.ranks,
        details=[f"Its outputs {difference_text(outputs.distances[module], limit)}."],
        module=module,
    )


def _judge_outputs(runs: Measurements) -> Judgement | None:
    """For two runs that never trained."""
    tolerance, agreed = runs.precision.tolerance, None
    for training in (False, True):
        if finding := _evaluation_finding(runs, 1, training, tolerance):
            return _diverged(finding)
        if (outputs := runs.outputs(1, training, tolerance)) is None:
            continue
        if outputs.first is not None:
            summary = "The runs took no step, and their forward passes had other inputs or dropout."
            advice = "Give both the same inputs, in eval mode."
            return _inconclusive(Inconclusive("different_data", summary, advice))
        agreed = outputs if outputs.reaches_the_end else agreed
    if agreed is None:
        return None
    if why := next(unfinished_runs(runs), None):
        return _inconclusive(why)
    return Judgement(
        Verdict.MATCH,
        f"The outputs of {phrases.count(len(agreed.distances), 'module')} agree within "
        f"{runs.precision.dtype} rounding. Neither run took a step, so no gradient was compared.",
    )
