"""The parameters that are beyond their tolerance at one step."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tracker.analysis.findings import Finding
from tracker.compare.causes.divergence import Cause, divergence, named
from tracker.compare.result import Quantity
from tracker.compare.study import Study
from tracker.compare.tracks import Gaps, Track

_MOST_DISTANCES = 20  # in a finding's evidence


class Crossing:
    def __init__(self, study: Study, quantity: Quantity, at: int) -> None:
        self.study, self.at, self.step = study, at, study.steps[at]
        self._of_gradients = quantity is Quantity.GRADIENTS
        self._grid = study.limits.gradients if self._of_gradients else study.updates
        self._rows = {study.tracks[r]: r for r in np.flatnonzero(self._grid.exceeded[:, at])}
        self.tracks = list(self._rows)  # in the model's order

    def gaps(self, track: Track) -> Gaps:
        return track.gradients if self._of_gradients else track.updates

    def distance(self, track: Track) -> float:
        return float(self._grid.distances[self._rows[track], self.at])

    def tolerance(self, track: Track) -> float:
        return float(self._grid.tolerances[self._rows[track], self.at])

    def limit(self, track: Track) -> float:
        """The tolerance as an absolute distance."""
        return self.tolerance(track) * float(self._grid.scales[self._rows[track], self.at])

    @property
    def multiples(self) -> list[Track]:
        return [track for track in self.tracks if self.gaps(track).all_multiples[self.at]]

    def ratios(self, tracks: Iterable[Track]) -> list[float]:
        return [self.gaps(track).ratio(self.at) for track in tracks]

    @property
    def is_everywhere(self) -> bool:
        """Nearly: a gradient that is all rounding error is never beyond its tolerance."""
        return len(self.tracks) >= 0.8 * sum(t.pair.reference.learns for t in self.study.tracks)

    def named(self, tracks: Sequence[Track] = ()) -> str:
        return named([name for track in tracks or self.tracks for name in track.pair.names])

    def finding(
        self,
        cause: Cause,
        summary: str,
        advice: str,
        first: Sequence[Track] = (),
        details: Iterable[str] = (),
        **evidence: Any,
    ) -> Finding:
        """`first` are the parameters to list ahead of the others."""
        furthest = sorted(self.tracks, key=self.distance, reverse=True)
        worst = furthest[0]
        measured = (
            f"{len(self.tracks)} of {len(self.study.tracks)} parameters are beyond their "
            f"tolerance. The furthest is {worst.label}, at {self.distance(worst):.2g} "
            f"against {self.tolerance(worst):.2g}."
        )
        if (unseen := self.study.steps[self.at - 1] + 1) < self.step:
            measured += f" It may have begun at any step from {unseen} on."
        ranks = (t.ranks_beyond(self.gaps(t), self.at, self.limit(t)) for t in first or self.tracks)
        return divergence(
            cause,
            summary,
            advice,
            step=self.step,
            parameters=(name for track in (*first, *self.tracks) for name in track.pair.names),
            ranks=set().union(*ranks),
            details=[*details, measured],
            distances={track.label: self.distance(track) for track in furthest[:_MOST_DISTANCES]},
            tolerance=self.tolerance(worst),
            **evidence,
        )
