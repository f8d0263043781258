"""What a comparison left out, and what it allowed for."""

from collections.abc import Iterator

from tracker.compare import conditions, endings
from tracker.compare.causes.divergence import factor_text, named
from tracker.compare.result import Verdict
from tracker.compare.study import Study
from tracker.compare.verdict import Judgement


def notes(study: Study, judgement: Judgement) -> Iterator[str]:
    reference, candidate = study.reference, study.candidate
    if reference.id == candidate.id:
        yield "The run was compared with itself, which shows nothing about its strategy."
    for side, run in (("reference", reference), ("candidate", candidate)):
        if run.attempts > 1:
            yield f"The {side} has {run.attempts} attempts; attempt {run.attempt} was compared."
        if run.status in endings.ENDINGS:
            yield f"The {side} {endings.ENDINGS[run.status]} after step {run.steps}."
    if study.gradient_scale != 1:
        yield (
            f"The candidate's gradients are {factor_text(1 / study.gradient_scale)} times the "
            "reference's, and its learning rate makes up for that."
        )
    if study.losses.factor != 1:
        yield f"The candidate's loss is shown divided by {factor_text(study.losses.factor)}."
    if hidden := [pair.names[0] for pair in study.matching.pairs if pair.fit.hides_weights]:
        yield f"Padding hides the weights of {named(hidden)}; only gradients were compared."
    if mixed := [pair.names[0] for pair in study.matching.pairs if pair.fit.is_mixed]:
        yield f"The values of {named(mixed)} are in another order; sums and norms were compared."
    if judgement.verdict is Verdict.MATCH and study.tracks:
        yield from _of_a_match(study, judgement.through)
    elif judgement.through > 1 and judgement.verdict is Verdict.INCONCLUSIVE:
        yield f"Up to step {judgement.through}, what was compared agrees."


def _of_a_match(study: Study, last: int) -> Iterator[str]:
    if study.reference.steps < study.candidate.steps:
        yield f"The reference ends at step {study.reference.steps}, before the candidate does."
    if study.parted_at:
        yield f"Only one run's gradient scaler skipped step {study.parted_at}; the runs part there."
    elif study.steps[-1] > last and not conditions.skipped(study.reference, study.steps[-1]):
        yield f"After step {last} the runs drift apart, as rounding alone can make them."
    elif max(study.reference.steps, study.candidate.steps) > last:
        yield f"No gradient after step {last} was compared."
    if study.precision.kinks:
        yield (
            "The model may have ReLUs or the like, where rounding can switch a gradient on or off. "
            "A small error is found only if it changes the loss or scales a gradient."
        )
    if study.limits.loss_differs[study.judged[0]]:
        yield "The losses differ, but not in a way that reaches the gradients."
