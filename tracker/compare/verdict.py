"""Weighs what was measured: initial weights first, then each step, then how much was seen."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from tracker.analysis import phrases
from tracker.analysis.findings import Finding
from tracker.compare import conditions, endings
from tracker.compare.causes import clipping, gradients, start, updates
from tracker.compare.causes.crossing import Crossing
from tracker.compare.causes.divergence import Cause, divergence, named
from tracker.compare.conditions import Obstacle
from tracker.compare.matching import Matching
from tracker.compare.outputs import evaluated_steps, module_name
from tracker.compare.recording import Recording
from tracker.compare.result import Quantity, Verdict
from tracker.compare.study import Study

FEWEST_STEPS = 3  # weights that start as zeros hide a fault for a step or two
_AFTER_AN_UPDATE = 4  # times the tolerance of the step before


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    summary: str
    advice: str = ""
    findings: tuple[Finding, ...] = ()
    through: int = 0  # the last step that the verdict rests on


def judge(study: Study) -> Judgement:
    if not (study.reference.steps or study.candidate.steps) and (found := _of_outputs(study)):
        return found
    if obstacle := next(_before_weights(study), None):
        return _inconclusive(obstacle)
    if findings := tuple(start.initial_findings(study.matching)):
        return _diverged(*findings)
    last = study.steps[study.judged[-1]] if study.judged else 0
    events = [*_in_training(study), *updates.half_skipped(study), *_in_evaluation(study)]
    if events:
        step, event = min(events, key=lambda event: event[0])
        return (
            _inconclusive(event, int(step) - 1) if isinstance(event, Obstacle) else _diverged(event)
        )
    if rate := updates.later_rate(study, last):
        return _diverged(rate)
    unfinished = endings.obstacles(study.reference, study.candidate)
    if obstacle := next(chain(unfinished, _too_little(study)), None):
        return _inconclusive(obstacle, last)
    steps = phrases.spans(study.steps[at] for at in study.judged)
    summary = (
        f"The runs match: {phrases.count(len(study.tracks), 'parameter')} start equal, and their "
        f"gradients and updates agree within {study.precision.dtype} rounding at steps {steps}."
    )
    return Judgement(Verdict.MATCH, summary, through=last)


def _diverged(first: Finding, *others: Finding) -> Judgement:
    return Judgement(
        Verdict.DIVERGED, first.summary, first.advice, (first, *others), first.step or 0
    )


def _inconclusive(obstacle: Obstacle, through: int = 0) -> Judgement:
    return Judgement(Verdict.INCONCLUSIVE, obstacle.reason, obstacle.advice, through=through)


def _sides(study: Study) -> tuple[tuple[str, Recording], ...]:
    return ("reference", study.reference), ("candidate", study.candidate)


def _before_weights(study: Study) -> Iterator[Obstacle]:
    for side, run in _sides(study):
        if not run.steps:
            yield Obstacle(
                f"The {side}, {run.name}, recorded no training step.",
                "Record a job that steps an optimizer with `tracker run`. To compare forward "
                "passes alone, record both runs with --module-outputs.",
            )
        if 0 not in run.sketched_steps:
            yield Obstacle(
                f"The {side}, {run.name}, has no sketches of its initial weights.",
                "Record it again with `tracker run`, without `sketches` in TRACKER_OFF.",
            )
        if run.missing_ranks:
            yield Obstacle(
                f"The {side}, {run.name}, has no log of {phrases.ranks(run.missing_ranks)}.",
                "Record every node into one run, so that all shards and batches are seen.",
            )
        idle = [rank for rank, log in run.ranks.items() if not log.sketched]
        if idle and (ending := endings.ENDINGS.get(run.status)):
            yield Obstacle(
                f"The {side}, {run.name}, {ending} before {phrases.ranks(idle)} took a step.",
                "Run `tracker findings` on it to see why.",
            )
    matching = study.matching
    ours = len({name for pair in matching.pairs for name in pair.reference.names})
    if not ours or _are_other_models(matching, ours):
        yield Obstacle(
            f"The runs train different models: {len(matching.only_reference)} of the reference's "
            f"{phrases.count(ours + len(matching.only_reference), 'parameter')} and "
            f"{len(matching.only_candidate)} of the candidate's have no counterpart in name, "
            "content or shape.",
            "Compare runs of one model. If it is one, pair the names with --map.",
        )


def _are_other_models(matching: Matching, paired: int) -> bool:
    # Where some weights are equal, the rest are more likely to be lost than to be another model's.
    if any(pair.starts_equal and not pair.reference.is_constant for pair in matching.pairs):
        return False
    ours, theirs = len(matching.only_reference), len(matching.only_candidate)
    if ours >= paired or theirs >= len(matching.pairs):
        return True
    # Transformers of one width share most names and shapes, and differ at their ends. A bad split
    # only loses layers, or cuts shards that do not add up.
    is_miscut = ours == theirs == len(matching.misshapen) and start.are_shards(matching.misshapen)
    return bool(ours and theirs) and not is_miscut


def _in_training(study: Study) -> Iterator[tuple[int, Finding | Obstacle]]:
    """The first step that is beyond its tolerance, if there is one."""
    runs = study.reference, study.candidate
    for at in study.judged:
        step, crossing = study.steps[at], Crossing(study, Quantity.GRADIENTS, at)
        found: Finding | Obstacle | None = None
        if crossing.tracks:
            found = (
                clipping.by_shards(crossing)
                or clipping.passed_on(crossing)
                or gradients.scaled_gradients(crossing)
                or conditions.other_data(*runs, step)
                or conditions.other_masks(*runs, step)
                or gradients.other_gradients(crossing)
            )
        elif at == study.judged[0]:
            found = gradients.scaled_before_clipping(study, at)
        if found is None and (crossing := Crossing(study, Quantity.UPDATES, at)).tracks:
            found = updates.other_updates(crossing)
        if found is not None:
            yield step, found
            return


def _in_evaluation(study: Study) -> Iterator[tuple[float, Finding]]:
    tolerances = {1: study.precision.tolerance}
    for at in study.judged:
        tolerances[study.steps[at] + 1] = _AFTER_AN_UPDATE * float(study.limits.strict[at])
    for step in sorted(evaluated_steps(study.reference) & tolerances.keys()):
        if finding := _evaluation_finding(study, step, False, tolerances[step]):
            yield step + 0.5, finding  # the same step's training says more, if it differs too


def _evaluation_finding(study: Study, step: int, training: bool, limit: float) -> Finding | None:
    outputs = study.outputs(step, training, limit)
    if outputs is None or outputs.first is None or not outputs.is_comparable:
        return None
    module, name = outputs.first, module_name(outputs.first)
    names = (name for pair in study.matching.pairs for name in pair.names)
    when = f"after step {step - 1}" if step > 1 else "before any update"
    return divergence(
        Cause.FORWARD,
        f"In evaluation {when}, the outputs differ on equal data. The first module whose output "
        f"differs is {name}.",
        f"Check {name}: its weights and buffers, its mode, and what is done to its input.",
        step=step - 1,
        parameters=(name for name in names if name.startswith(f"{module}.")),
        ranks=study.candidate.ranks,
        details=[f"Its distance is {outputs.distances[module]:.2g}, against {limit:.2g}."],
        module=module,
    )


def _of_outputs(study: Study) -> Judgement | None:
    """For two runs that never trained."""
    tolerance, agreed = study.precision.tolerance, None
    for training in (False, True):
        if finding := _evaluation_finding(study, 1, training, tolerance):
            return _diverged(finding)
        if (outputs := study.outputs(1, training, tolerance)) is None:
            continue
        if outputs.first is not None:
            reason = "The runs took no step, and their forward passes had other inputs or dropout."
            return _inconclusive(Obstacle(reason, "Give both the same inputs, in eval mode."))
        agreed = outputs if outputs.reaches_the_end else agreed
    if agreed is None:
        return None
    if obstacle := next(endings.obstacles(study.reference, study.candidate), None):
        return _inconclusive(obstacle)
    return Judgement(
        Verdict.MATCH,
        f"The outputs of {phrases.count(len(agreed.distances), 'module')} agree within "
        f"{study.precision.dtype} rounding. Neither run took a step, so no gradient was compared.",
    )


def _too_little(study: Study) -> Iterator[Obstacle]:
    matching, runs = study.matching, (study.reference, study.candidate)
    for side, run in _sides(study):
        if not run.has_gradients:
            yield Obstacle(
                f"The runs start from the same weights, but the {side}, {run.name}, recorded no "
                "gradients: its optimizer keeps them in partitions, as ZeRO does.",
                "Compare a run whose optimizer is not partitioned, such as ZeRO stage 0.",
            )
    if lone := [u.name for u in (*matching.only_reference, *matching.only_candidate) if u.learns]:
        yield Obstacle(
            f"What was compared agrees, but only one run trains {named(lone)}.",
            "Pair these parameters with --map.",
        )
    tracks = [track for track in study.tracks if track.pair.reference.learns]
    if study.judged and (unseen := [t.label for t in tracks if not t.was_compared]):
        yield Obstacle(
            f"Neither the gradients nor the updates of {named(unseen)} could be compared.",
            "Record a few more steps, with an optimizer from torch.optim or a subclass of one.",
        )
    usable = [n for n in study.steps[1:] if not conditions.skipped(study.reference, n)]
    if study.parted_at and len([n for n in usable if n < study.parted_at]) < FEWEST_STEPS:
        yield Obstacle(
            f"Only one run's gradient scaler skipped step {study.parted_at}, too early to compare.",
            "Start both scalers from a scale that does not overflow, such as init_scale=1024.",
        )
    if len(usable) < FEWEST_STEPS:
        yield Obstacle(
            f"The runs have only {phrases.count(len(usable), 'sketched update')} in common. "
            f"Nothing differs so far, but a match takes {FEWEST_STEPS}.",
            f"Train both for at least {FEWEST_STEPS} steps that no gradient scaler skips.",
        )
    if not (study.judged and tracks):
        yield Obstacle(
            "No gradient could be judged: the reference's are zero, not finite, or too far from "
            "those of the second reference.",
            "Compare runs that learn, with fixed data and no dropout.",
        )
    jump = study.losses.first_jump(study.precision)
    judged = {study.steps[at] for at in study.judged}
    if (
        jump
        and study.precision.kinks
        and (study.losses.gap(jump) or 0) < study.furthest_before(jump)
    ):
        return
    if jump and jump not in judged and jump < (study.parted_at or jump + 1):
        seen = conditions.other_data(*runs, jump)
        yield seen or Obstacle(
            f"The runs agree at first, but their losses part at step {jump}, too suddenly for "
            "rounding, and that step's gradients could not be judged.",
            f"Record both again with TRACKER_SKETCH_STEPS={jump + 1}.",
        )
