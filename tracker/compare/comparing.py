"""Compares two runs from their logs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import click
import numpy as np

from tracker.compare.differences import differences
from tracker.compare.mapping import NameMapping
from tracker.compare.notes import notes
from tracker.compare.recording import Recording
from tracker.compare.report import report_text
from tracker.compare.result import ComparedRun, Comparison, Match, Unmatched, Verdict
from tracker.compare.study import Study
from tracker.compare.verdict import judge
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder, RunFolder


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
    if tolerance is not None and not (math.isfinite(tolerance) and 0 < tolerance < 1):
        raise UsageError(f"the tolerance must be above 0 and below 1, not {tolerance}.")
    if calibration is not None and calibration.id == candidate.id:
        raise UsageError(
            "the candidate cannot calibrate its own comparison; use a second reference."
        )
    names = NameMapping(mapping or {})
    ours, theirs = Recording.read(reference), Recording.read(candidate)
    second = Recording.read(calibration) if calibration else None
    with np.errstate(all="ignore"):  # a run's NaNs are data
        study = Study(ours, theirs, names, second, tolerance)
        judgement = judge(study)
        return Comparison(
            verdict=judgement.verdict,
            summary=judgement.summary,
            reference=_described(ours, study.losses.reference),
            candidate=_described(theirs, study.losses.candidate),
            advice=judgement.advice,
            findings=tuple(replace(found, attempt=theirs.attempt) for found in judgement.findings),
            notes=tuple(notes(study, judgement)),
            precision=study.precision.dtype,
            matches=tuple(
                Match(t.label, "+".join(t.pair.candidate.names), t.pair.by, str(t.pair.fit))
                for t in study.tracks
            ),
            unmatched=tuple(dict.fromkeys(_unmatched(study))),
            differences=differences(ours, theirs),
            distances=tuple(study.distances(judgement.through)),
        )


def assert_equivalent(
    reference: Any,
    candidate: Any,
    *,
    mapping: Mapping[str, str] | None = None,
    calibration: Any = None,
    tolerance: float | None = None,
) -> Comparison:
    """Raise AssertionError with the report of `tracker compare`, unless the runs match.

    A run is a name, an id, `latest`, or what `tracker.init` returned.
    """
    __tracebackhide__ = True
    comparison = compare_named(reference, candidate, mapping, calibration, tolerance)
    if comparison.verdict is not Verdict.MATCH:
        raise AssertionError(click.unstyle(report_text(comparison)))
    return comparison


def compare_named(
    reference: Any,
    candidate: Any,
    mapping: Mapping[str, str] | None,
    calibration: Any,
    tolerance: float | None,
) -> Comparison:
    """`compare_runs` on runs in $TRACKER_DIR."""
    from tracker.store import Store  # duckdb is slow to import, and `compare_runs` needs none

    store = Store(DataFolder.from_environment())

    def find(run: Any) -> RunFolder:
        return store.resolve(str(getattr(run, "id", run)))

    second = None if calibration is None else find(calibration)
    return compare_runs(
        find(reference), find(candidate), mapping=mapping, calibration=second, tolerance=tolerance
    )


def _described(run: Recording, losses: dict[int, float]) -> ComparedRun:
    return ComparedRun(run.id, run.name, run.world_size, run.steps, tuple(losses.items()))


def _unmatched(study: Study) -> Iterator[Unmatched]:
    sides = {"reference": study.matching.only_reference, "candidate": study.matching.only_candidate}
    for side, units in sides.items():
        yield from (Unmatched(side, unit.name, unit.parameter.shape) for unit in units)
