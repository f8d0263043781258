"""Everything that is measured about two runs, before anything is concluded."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tracker.compare import conditions, optimizers
from tracker.compare.limits import Grid, Limits, gradient_limits, relative, update_limits
from tracker.compare.losses import Losses
from tracker.compare.mapping import NameMapping
from tracker.compare.matching import Matching, match
from tracker.compare.outputs import OutputGaps, compare_outputs
from tracker.compare.pieces import pieces_of
from tracker.compare.precision import Precision
from tracker.compare.recording import Recording
from tracker.compare.result import Distance, Quantity
from tracker.compare.sketch import Floats
from tracker.compare.tracks import Track, tracks_of
from tracker.errors import UsageError


class Study:
    def __init__(
        self,
        reference: Recording,
        candidate: Recording,
        mapping: NameMapping,
        calibration: Recording | None,
        tolerance: float | None,
    ) -> None:
        self.reference, self.candidate, self.calibration = reference, candidate, calibration
        self.precision = Precision.of([reference, candidate], tolerance)
        self.steps = sorted(reference.sketched_steps & candidate.sketched_steps)
        self.matching = Matching([], [], [], [])
        if self.steps[:1] == [0]:
            self._pieces = pieces_of(reference, self.steps)
            self.matching = match(self._pieces, pieces_of(candidate, self.steps), mapping)
        last = self.matching.pairs[-1:]
        stages = (last[0].reference.ranks, last[0].candidate.ranks) if last else ((), ())
        same_start = bool(last) and all(pair.starts_equal for pair in self.matching.pairs)
        self.losses = Losses.of(reference, candidate, stages, same_start)
        self.tracks = tracks_of(self.matching.pairs, self.steps)
        self.gradient_scale = 1.0
        self._allow_for_rates()

    def _allow_for_rates(self) -> None:
        """With SGD, N times the gradients at an N-th of the rate is the same training."""
        scale = optimizers.rate_ratio(self.reference, self.candidate)
        learning = [track for track in self.tracks if track.pair.reference.learns]
        if learning and len(self.steps) > 1 and not optimizers.is_same(scale, 1):
            seen = np.median([track.gradients.ratio(1) for track in learning])
            if abs(seen * scale - 1) < min(self.precision.tolerance, abs(seen - 1) / 5):
                self.gradient_scale = scale
                self.tracks = tracks_of(self.matching.pairs, self.steps, scale)

    @cached_property
    def limits(self) -> Limits:
        return gradient_limits(self.tracks, self.steps, self.precision, self.losses, self.noise)

    @cached_property
    def updates(self) -> Grid:
        steps = range(len(self.steps))
        told_apart = [[bool(self.changed_settings(t, at)) for at in steps] for t in self.tracks]
        kinds = optimizers.kinds(self.reference) | optimizers.kinds(self.candidate)
        return update_limits(self.tracks, self.limits, self.precision, kinds, np.array(told_apart))

    def changed_settings(self, track: Track, at: int) -> dict[str, tuple[Any, Any]]:
        if self.gradient_scale != 1:
            return {}
        runs = self.reference, self.candidate
        return optimizers.changed_settings(*runs, track.pair, self.steps[at])

    @cached_property
    def noise(self) -> Floats:
        """By step, how far the second reference's gradients are from the first's."""
        if self.calibration is None:
            return np.zeros(len(self.steps))
        matching = Matching([], [], [], [])
        if self.calibration.sketched_steps >= {0, 1}:
            matching = match(self._pieces, pieces_of(self.calibration, self.steps), NameMapping({}))
        equal = all(pair.starts_equal for pair in matching.pairs)
        if not (matching.pairs and matching.is_complete and equal):
            raise UsageError(
                f"{self.calibration.name} cannot calibrate the comparison: it must train the "
                f"model of {self.reference.name} from the same initial weights."
            )
        tracks = tracks_of(matching.pairs, self.steps)
        distances, _ = relative(tracks, [t.gradients for t in tracks], self.precision.is_full)
        return np.maximum.accumulate(np.nan_to_num(np.fmax.reduce(distances), posinf=0))

    @cached_property
    def parted_at(self) -> int | None:
        """The first step that one run's gradient scaler skipped and the other's did not."""
        runs = self.reference, self.candidate
        steps = (n for n in self.reference.curve_steps if n <= self.candidate.steps)
        return next((n for n in steps if len({conditions.skipped(r, n) for r in runs}) > 1), None)

    @cached_property
    def judged(self) -> list[int]:
        """The indices of the steps whose gradients can be held against a tolerance."""
        grid = self.limits.gradients
        usable = (~np.isnan(grid.distances + grid.tolerances)).sum(0)
        return [
            at
            for at, step in enumerate(self.steps)
            if at and usable[at] and step < (self.parted_at or step + 1)
            if not conditions.skipped(self.reference, step)
        ]

    def furthest_before(self, step: int) -> float:
        """The largest distance of a gradient at an earlier step."""
        earlier = self.limits.gradients.distances[:, np.array(self.steps) < step]
        return float(np.nan_to_num(earlier, posinf=0).max(initial=0))

    def outputs(self, step: int, training: bool, tolerance: float) -> OutputGaps | None:
        runs = self.reference, self.candidate
        gaps = compare_outputs(runs, self.matching.pairs, step, training, tolerance)
        if gaps is None or not training or step - 1 not in self.steps:
            return gaps
        at = self.steps.index(step - 1)
        apart = [t for t in self.tracks if t.weights.worst[at] > tolerance * t.weights.sizes[at]]
        return replace(gaps, drifted=frozenset(t.pair.names[0].rpartition(".")[0] for t in apart))

    def distances(self, through: int) -> Iterator[Distance]:
        """Steps after `through` are shown, but not judged."""
        if not self.tracks:
            return
        judged = {at for at in self.judged if self.steps[at] <= through}
        grids = {Quantity.GRADIENTS: self.limits.gradients, Quantity.UPDATES: self.updates}
        for row, track in enumerate(self.tracks):
            fit = track.pair.fit
            if not fit.hides_weights:
                yield Distance(
                    track.label, 0, Quantity.WEIGHTS, max(fit.start_distances), fit.tolerance
                )
            for quantity, grid in grids.items():
                for at in np.flatnonzero(~np.isnan(grid.distances[row])):
                    limit = float(grid.tolerances[row, at])
                    tolerance = limit if at in judged and not np.isnan(limit) else None
                    distance = float(grid.distances[row, at])
                    yield Distance(track.label, self.steps[at], quantity, distance, tolerance)
