"""The reasons why two runs can be called neither equal nor different."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.analysis.findings import Finding, Severity
from tracker.compare.causes.divergence import named
from tracker.compare.causes.initial_weights import are_shards
from tracker.compare.matching import Matching
from tracker.compare.measurements import Measurements
from tracker.compare.recording import Recording
from tracker.compare.result import percent
from tracker.compare.tolerances import MAX_TOLERANCE

MIN_STEPS = 3  # weights that start as zeros hide a fault for a step or two
BAD_ENDINGS = {
    Status.FAILED: "failed",
    Status.KILLED: "was killed",
    Status.HUNG: "hung",
    Status.LOST: "was lost",
}
# Every step is checked for these, while only some are sketched.
_WRONG_WEIGHTS = ("replica_desync", "tied_weight_desync", "non_finite")
_SEE_WHY = "Run `tracker findings` on it to see why."


@dataclass(frozen=True)
class Inconclusive:
    reason: str  # as docs/compare.md lists them
    summary: str
    advice: str


def other_data(runs: Measurements, step: int) -> Inconclusive | None:
    if runs.same_data(step) is not False:
        return None
    sums = [record.event.samples for record in runs.candidate.at(step)]
    alike = len(sums) > 1 and sums[0] is not None and all(own == sums[0] for own in sums)
    return Inconclusive(
        "different_data",
        f"The runs trained on different data at step {step}"
        + ("; every rank of the candidate drew the same batch." if alike else "."),
        "Give both runs the same global batch at each step: the same order (shuffle=False, or one "
        "sampler with one seed), no random augmentation, and a batch size per rank that, times the "
        "data-parallel ranks and the accumulation steps, equals the reference's.",
    )


def other_masks(runs: Measurements, step: int) -> Inconclusive | None:
    # Without a DataLoader to mark where the first step begins, the second speaks for it.
    unmarked = step == runs.start + 1 and any(
        one.event.samples is None for one in runs.candidate.at(step)
    )
    ours, theirs = (
        {found.event.random for found in run.at(step) + run.at(step + 1) * unmarked} - {None}
        for run in runs.sides.values()
    )
    if ours == theirs:
        return None
    who = "The runs drew different" if ours and theirs else "Only one of the runs drew"
    return Inconclusive(
        "different_randomness",
        f"{who} random numbers in step {step}, as dropout masks or random batches do.",
        "Set dropout and other noise to 0 in both runs, and fix the batches. Masks depend on how a "
        "batch is split, so one seed is not enough.",
    )


def unusable_runs(runs: Measurements) -> Iterator[Inconclusive]:
    for side, run in runs.sides.items():
        if not run.steps:
            yield Inconclusive(
                "no_steps",
                f"The {side}, {run.name}, recorded no training step.",
                "Record a job that steps an optimizer with `tracker run`. To compare forward "
                "passes alone, record both runs with --module-outputs.",
            )
        if 0 not in run.sketched_steps:
            yield Inconclusive(
                "no_sketches",
                f"The {side}, {run.name}, has no record of its initial weights.",
                "Record it again with `tracker run`, without `sketches` in TRACKER_OFF.",
            )
        yield from _missing_ranks(side, run)
        idle = [rank for rank, log in run.ranks.items() if not log.sketched]
        if idle and (ending := BAD_ENDINGS.get(run.status)):
            yield Inconclusive(
                "failed",
                f"The {side}, {run.name}, {ending} before {phrases.ranks(idle)} took a step.",
                _SEE_WHY,
            )
    matching = runs.matching
    ours = len({name for pair in matching.pairs for name in pair.reference.names})
    if not ours or _are_other_models(matching, ours):
        yield Inconclusive(
            "different_models",
            f"The runs train different models: {len(matching.only_reference)} of the reference's "
            f"{phrases.count(ours + len(matching.only_reference), 'parameter')} and "
            f"{len(matching.only_candidate)} of the candidate's have no counterpart in name, "
            "content or shape.",
            "Compare runs of one model. If it is one, pair the names with --map.",
        )


def missing_ranks(runs: Measurements) -> Iterator[Inconclusive]:
    for side, run in runs.sides.items():
        yield from _missing_ranks(side, run)


def _missing_ranks(side: str, run: Recording) -> Iterator[Inconclusive]:
    if run.missing_ranks:
        yield Inconclusive(
            "missing_rank",
            f"The {side}, {run.name}, has no log of {phrases.ranks(run.missing_ranks)}.",
            "Record every node into one run, so that all shards and batches are seen.",
        )


def unplaced_resume(runs: Measurements) -> Inconclusive | None:
    """For a candidate that starts from other weights than the reference has at any known step."""
    ours, theirs = (
        any(log.loads_state for log in run.ranks.values()) for run in runs.sides.values()
    )
    if ours or not theirs or runs.reference.is_fingerprint:
        return None
    return Inconclusive(
        "resume_not_sketched",
        "The candidate resumes from a checkpoint, and no recorded step of the reference has those "
        "weights.",
        "Record both again with TRACKER_SKETCH_STEPS set to the step of the stop plus "
        f"{MIN_STEPS}. If the candidate should start afresh, remove the checkpoint.",
    )


def unchecked_resume(runs: Measurements) -> Iterator[Inconclusive]:
    """For a resume after which the weights are not equal to the bit."""
    start = runs.start
    if runs.reference.steps <= start:
        yield Inconclusive(
            "too_few_steps",
            f"The candidate resumes after step {start}, and the reference has no later step.",
            f"Train the reference for at least {start + MIN_STEPS} steps.",
        )
    if not (runs.params and start + 1 in runs.steps):
        yield Inconclusive(
            "resume_not_sketched",
            f"Nothing shows that the resume after step {start} lost anything. But the runs are not "
            "equal to the bit, and the gradients of that step were not recorded in both.",
            f"Record both again with TRACKER_SKETCH_STEPS={start + MIN_STEPS}.",
        )
    elif not runs.judged:
        yield Inconclusive(
            "drifted_apart",
            f"At the resume after step {start} the weights are too far from the reference's to "
            "judge a gradient. Rounding alone can do that in time, as can a wrong checkpoint.",
            "Stop earlier, or train in float32 with torch.use_deterministic_algorithms(True).",
        )


def _are_other_models(matching: Matching, paired: int) -> bool:
    # Where some weights are equal, the rest are more likely to be lost than to be another model's.
    if any(pair.starts_equal and not pair.reference.is_constant for pair in matching.pairs):
        return False
    ours, theirs = len(matching.only_reference), len(matching.only_candidate)
    if ours >= paired or theirs >= len(matching.pairs):
        return True
    # Transformers of one width share most names and shapes, and differ at their ends. A bad split
    # only loses layers, or makes shards that do not add up.
    is_missharded = ours == theirs == len(matching.wrong_shape) and are_shards(matching.wrong_shape)
    return bool(ours and theirs) and not is_missharded


def too_little_evidence(runs: Measurements) -> Iterator[Inconclusive]:
    for side, run in runs.sides.items():
        if not run.has_gradients:
            yield Inconclusive(
                "no_gradients",
                f"The runs start from the same weights, but the {side}, {run.name}, recorded no "
                "gradients: its optimizer keeps them where they cannot be read.",
                "Use an optimizer from torch.optim, or from a framework that tracker supports.",
            )
    if unmatched := [p.name for p in runs.matching.unmatched if p.has_grad]:
        yield Inconclusive(
            "unmatched_parameters",
            f"What was compared agrees, but only one run trains {named(unmatched)}.",
            "Pair these parameters with --map.",
        )
    if runs.judged and (unseen := [p.label for p in runs.trained if not p.was_compared]):
        yield Inconclusive(
            "unobserved_parameters",
            f"Neither the gradients nor the updates of {named(unseen)} could be compared.",
            "Record a few more steps, with an optimizer from torch.optim or a subclass of one.",
        )
    usable = [n for n in runs.steps[1:] if not runs.reference.skipped(n)]
    skipped = runs.scalers_differ_at
    if skipped and sum(n < skipped for n in usable) < MIN_STEPS:
        yield Inconclusive(
            "scaler_skipped",
            f"Only one run's gradient scaler skipped step {skipped}, too early to compare.",
            "Start both scalers from a scale that does not overflow, such as init_scale=1024.",
        )
    if len(usable) < MIN_STEPS:
        yield Inconclusive(
            "too_few_steps",
            f"The runs have only {phrases.count(len(usable), 'recorded update')} in common. "
            f"Nothing differs so far, but a match takes {MIN_STEPS}.",
            f"Train both for at least {MIN_STEPS} steps that no gradient scaler skips.",
        )
    if not (runs.judged and runs.trained):
        yield Inconclusive(
            "no_gradients",
            "No gradient could be judged: the reference's are zero, not finite, or too far from "
            "those of the second reference.",
            "Compare runs that learn, with fixed data and no dropout.",
        )
    yield from _amplified_rounding(runs)
    jump = runs.losses.first_jump(runs.precision)
    judged = {runs.steps[at] for at in runs.judged}
    if jump and runs.precision.kinks and (runs.losses.gap(jump) or 0) < runs.furthest_before(jump):
        return
    if jump and jump not in judged and jump < (skipped or jump + 1):
        yield other_data(runs, jump) or Inconclusive(
            "losses_diverge",
            f"The runs agree at first, but their losses diverge at step {jump}, too suddenly for "
            "rounding, and that step's gradients could not be judged.",
            f"Record both again with TRACKER_SKETCH_STEPS={jump + 1}.",
        )


def _amplified_rounding(runs: Measurements) -> Iterator[Inconclusive]:
    """In low precision, a right Muon's updates can be as far off as a wrong one's."""
    kinds = sorted(kind for kind in runs.candidate.optimizer_classes if "muon" in kind.lower())
    matrices = [row for row, param in enumerate(runs.params) if 1 not in param.sketch.shape]
    for at in runs.judged[:1] if kinds else ():
        distances, limits = (
            runs.updates.distances[matrices, at],
            runs.updates.tolerances[matrices, at],
        )
        far = distances[np.isnan(limits) & (distances > MAX_TOLERANCE)]
        if 2 * len(far) > len(matrices):
            yield Inconclusive(
                "amplified_rounding",
                f"At step {runs.steps[at]} the gradients agree, and the updates of most matrices "
                f"differ by about {percent(float(np.median(far)))} of their norm. {kinds[0]} does "
                "that if it orthogonalises each shard by itself, but can also make it of "
                f"{runs.precision.dtype} rounding.",
                "Record both runs in float32.",
            )


def unfinished_runs(runs: Measurements) -> Iterator[Inconclusive]:
    """Runs that agree so far match only if they also went on as they should."""
    reference, candidate = runs.reference, runs.candidate
    who = f"The candidate, {candidate.name},"
    made, due = candidate.steps, reference.steps
    if made >= due:
        made, due = candidate.fewest_steps, reference.fewest_steps
    progress = phrases.count(candidate.steps, "step")
    if made < due:
        progress = f"{made:,} of the reference's {phrases.count(due, 'step')}"
        if made < candidate.steps:
            ranks = (rank for rank, log in candidate.ranks.items() if log.last_step == made)
            progress += f" on {phrases.ranks(ranks)}"
    # Of a run that was lost, only the steps show whether it came to its end.
    if candidate.status in BAD_ENDINGS and (made < due or candidate.status is not Status.LOST):
        yield Inconclusive(
            "failed", f"{who} {BAD_ENDINGS[candidate.status]} after {progress}.", _SEE_WHY
        )
    if made < due and candidate.attempts > candidate.attempt + 1:
        yield Inconclusive(
            "restarted",
            f"{who} was restarted after {progress}, and its later attempts cannot be compared.",
            "Compare it with a reference that runs through without a restart.",
        )
    if made < due and candidate.status is Status.RUNNING:
        yield Inconclusive(
            "still_running",
            f"{who} is still running, and has made {progress}.",
            "Wait for its end.",
        )
    if made < due:
        yield Inconclusive(
            "stopped_early",
            f"{who} ended after {progress}.",
            "Train both for the same number of steps. If they should be equal already, look at "
            "the length of the data and at what ends the loop.",
        )
    if reference.status is not Status.FINISHED and reference.steps < candidate.steps:
        ending = BAD_ENDINGS.get(reference.status)
        yield Inconclusive(
            "reference_unfinished",
            f"The reference, {reference.name}, {ending or 'is still running'} after "
            f"{reference.steps:,} of the candidate's {phrases.count(candidate.steps, 'step')}.",
            _SEE_WHY if ending else "Wait for its end.",
        )
    shared = {finding.kind for finding in _errors(reference)}
    for finding in _errors(candidate):
        if finding.kind not in shared:
            yield Inconclusive(
                "candidate_error",
                f"The compared steps agree, but the candidate, {candidate.name}, has an error of "
                f"its own. {finding.summary}",
                finding.advice,
            )


def _errors(run: Recording) -> list[Finding]:
    errors = (found for found in run.findings if found.severity is Severity.ERROR)
    return [error for error in errors if error.kind in _WRONG_WEIGHTS and not error.resolved]
