"""Compares two runs from their logs, and lists what was left out and what else differs."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracker.compare.buffers import buffers_in_training
from tracker.compare.causes.divergence import factor_text, named
from tracker.compare.causes.resumes import Resume
from tracker.compare.inconclusive import BAD_ENDINGS
from tracker.compare.matching import NameMapping
from tracker.compare.measurements import Measurements
from tracker.compare.parts import parts_of, since
from tracker.compare.recording import Precision, Recording
from tracker.compare.result import ComparedRun, Comparison, Difference, Match, Unmatched, Verdict
from tracker.compare.verdict import Judgement, judge, judge_resumed
from tracker.errors import UsageError
from tracker.logs.folder import RunFolder
from tracker.runners.probe.flatten import flatten

_Part = tuple[Measurements, Judgement]


def compare_runs(
    reference: RunFolder,
    candidate: RunFolder,
    *,
    mapping: Mapping[str, str] | None = None,
    calibration: RunFolder | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Whether the candidate computes what the reference does, and if not, where it first differs.

    `mapping` takes the candidate's names to the reference's. `calibration` is a second correct
    run, whose distance from the reference widens the tolerance. `tolerance` replaces the one that
    follows from the dtype.
    """
    theirs = Recording.read(candidate)
    ours = Recording.read(reference, theirs)
    second = Recording.read(calibration) if calibration else None
    return compare_recordings(ours, theirs, mapping, second, tolerance)


def compare_recordings(
    ours: Recording,
    theirs: Recording,
    mapping: Mapping[str, str] | None = None,
    second: Recording | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """`compare_runs` on a reference, a candidate and a second reference that have been read."""
    if tolerance is not None and not 0 < tolerance < 1:
        raise UsageError(f"the tolerance must be above 0 and below 1, not {tolerance}.")
    if second is not None and second.id == theirs.id:
        raise UsageError(
            "the candidate cannot calibrate its own comparison; use a second reference."
        )
    names = NameMapping(mapping or {})
    with np.errstate(all="ignore"):  # a run's NaNs are data
        parts = list(_judged_parts(ours, theirs, names, second, tolerance))
        runs, judgement = parts[-1]
        paired = next((own for own, _ in parts if own.params), runs)
        lone = [("reference", param) for param in paired.matching.only_reference]
        lone += [("candidate", param) for param in paired.matching.only_candidate]
        agreed = " ".join(own.summary for _, own in parts if own.summary)
        losses = {step: loss for own, _ in parts for step, loss in own.losses.candidate.items()}
        attempt = runs.candidate.attempt
        return Comparison(
            verdict=judgement.verdict,
            summary=agreed if judgement.verdict is Verdict.MATCH else judgement.summary,
            reference=_described(ours, parts[0][0].losses.reference),
            candidate=_described(runs.candidate, losses),
            advice=judgement.advice,
            reason=judgement.reason,
            findings=tuple(replace(found, attempt=attempt) for found in judgement.findings),
            notes=tuple(_notes(parts)),
            precision=runs.precision.dtype,
            matches=tuple(
                Match(p.label, "+".join(p.pair.candidate.names), p.pair.by, str(p.pair.alignment))
                for p in paired.params
            ),
            unmatched=tuple(
                dict.fromkeys(Unmatched(side, p.name, p.row.shape) for side, p in lone)
            ),
            differences=_differences(ours, theirs),
            distances=tuple(cell for own, seen in parts for cell in own.distances(seen.through)),
        )


def _judged_parts(
    ours: Recording,
    theirs: Recording,
    names: NameMapping,
    second: Recording | None,
    tolerance: float | None,
) -> Iterator[_Part]:
    """Each stretch of the candidate between two resumes, up to the first that is no match."""
    precision, parts = Precision.of([ours, theirs], tolerance), parts_of(ours, theirs)
    for before, part in zip([None, *parts], parts, strict=False):
        if start := part.start:
            calibration = second and since(second, start)
            runs = Measurements(since(ours, start), part, names, calibration, precision)
            judgement = judge_resumed(Resume(runs, ours, before), part is parts[-1])
        else:
            runs = Measurements(ours, part, names, second, precision)
            judgement = judge(runs, part is parts[-1])
        yield runs, judgement
        if judgement.verdict is not Verdict.MATCH:
            return


def _described(run: Recording, losses: dict[int, float]) -> ComparedRun:
    return ComparedRun(run.id, run.name, run.world_size, run.steps, tuple(losses.items()))


def _notes(parts: list[_Part]) -> Iterator[str]:
    first, (runs, judgement) = parts[0][0], parts[-1]
    if runs.reference.id == runs.candidate.id:
        yield "The run was compared with itself, which shows nothing about its strategy."
    if first.start:
        yield f"The candidate starts from the weights of step {first.start}, not the initial ones."
    for side, run in runs.sides.items():
        if run.attempts > 1 and len(parts) == 1:
            yield f"The {side} has {run.attempts} attempts; attempt {run.attempt} was compared."
        if run.status in BAD_ENDINGS:
            yield f"The {side} {BAD_ENDINGS[run.status]} after step {run.steps}."
    if runs.gradient_scale != 1:
        yield (
            f"The candidate's gradients are {factor_text(1 / runs.gradient_scale)} times the "
            "reference's, and its learning rate makes up for that."
        )
    if runs.losses.factor != 1:
        yield f"The candidate's loss is shown divided by {factor_text(runs.losses.factor)}."
    if hidden := [pair.names[0] for pair in runs.matching.pairs if pair.alignment.hides_weights]:
        yield f"Padding hides the weights of {named(hidden)}; only gradients were compared."
    if mixed := [pair.names[0] for pair in runs.matching.pairs if pair.alignment.is_mixed]:
        yield f"The values of {named(mixed)} are reordered; only sums and norms were compared."
    if judgement.verdict is Verdict.MATCH and runs.params and not judgement.is_exact:
        yield from _of_a_match(runs, judgement.through)
    elif judgement.through > 1 and judgement.verdict is Verdict.INCONCLUSIVE:
        yield f"Up to step {judgement.through}, what was compared agrees."


def _of_a_match(runs: Measurements, last: int) -> Iterator[str]:
    if runs.reference.steps < runs.candidate.steps:
        yield f"The reference ends at step {runs.reference.steps}, before the candidate does."
    if skipped := runs.scalers_differ_at:
        yield f"Only one run's gradient scaler skipped step {skipped}; the runs diverge there."
    elif runs.steps[-1] > last and not runs.reference.skipped(runs.steps[-1]):
        yield f"After step {last} the runs drift apart, as rounding alone can make them."
    elif max(runs.reference.steps, runs.candidate.steps) > last:
        yield f"No gradient after step {last} was compared."
    if runs.precision.kinks:
        yield (
            "The model may have ReLUs or the like, where rounding can switch a gradient on or off. "
            "A small error is found only if it changes the loss or scales a gradient."
        )
    if local := [one.name for one in buffers_in_training(runs) if one.is_local]:
        yield (
            f"The buffers {named(local)} differ. They were not judged, since each rank or "
            "micro-batch fills them from its own part of the data."
        )
    keys = runs.reference.state_keys | runs.candidate.state_keys
    if keys and np.isnan(runs.moments.distances + runs.moments.tolerances).all() and not runs.start:
        yield "The optimizers' state was compared only through the updates that it gives."
    if runs.tolerances.loss_differs[runs.judged[0]]:
        yield "The losses differ, but not in a way that reaches the gradients."


def _differences(reference: Recording, candidate: Recording) -> tuple[Difference, ...]:
    """In config, code, versions, optimizers and environment."""
    ours, theirs = dict(_facts(reference)), dict(_facts(candidate))
    if reference.is_fingerprint or candidate.is_fingerprint:  # which keeps only some facts
        shared = [key for key in ours if None not in (ours[key], theirs.get(key))]
        ours, theirs = ({key: facts[key] for key in shared} for facts in (ours, theirs))
    sections = list(dict.fromkeys(section for section, _ in ours | theirs))
    keys = sorted(ours | theirs, key=lambda key: sections.index(key[0]))
    return tuple(
        Difference(*key, ours.get(key), theirs.get(key))
        for key in keys
        if ours.get(key) != theirs.get(key)
    )


def _facts(run: Recording) -> Iterator[tuple[tuple[str, str], Any]]:
    described, logs = run.description, run.ranks.values()
    origin = described.provenance
    sections: dict[str, dict[str, Any]] = {
        "config": described.config,
        "code": {
            "command": shlex.join(described.command) or None,
            **{key: origin.get(key) for key in ("git_commit", "git_branch", "git_dirty")},
            **{name: digest[:12] for name, digest in origin.get("code", {}).items()},
        },
        "versions": {
            "python": _all({log.writer.python for log in logs}),
            "torch": _all({log.writer.torch for log in logs}),
            "platform": origin.get("platform"),
        },
        "optimizer": {
            "class": _all(run.optimizer_classes),
            "lr": next(iter(run.learning_rates(1)), None),
        },
        "environment": {
            "precision": Precision.of([run]).dtype if run.steps else None,
            "device": _all({log.device and log.device.partition(":")[0] for log in logs}),
            **origin.get("environment", {}),
        },
    }
    for section, values in sections.items():
        for key, value in flatten(values):
            yield (section, key), value


def _all(values: set[Any]) -> str | None:
    return ", ".join(sorted(filter(None, values))) or None
