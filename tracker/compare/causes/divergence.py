"""The finding that reports a divergence, and the parameters that exceed their tolerance."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

import numpy as np

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Severity
from tracker.compare.distances import ComparedParam, Distances
from tracker.compare.measurements import Measurements
from tracker.compare.result import Quantity, difference_text

_MAX_DISTANCES = 20  # in a finding's evidence


class Cause(StrEnum):
    FRESH_WEIGHTS = "fresh_weights"
    INITIAL_WEIGHTS = "initial_weights"
    MISSING_SHARD = "missing_shard"
    MISPLACED_SHARD = "misplaced_shard"
    MISSING_PARAMETERS = "missing_parameters"
    GRADIENT_SCALE = "gradient_scale"
    UNREDUCED_GRADIENTS = "unreduced_gradients"
    MISSING_GRADIENTS = "missing_gradients"
    NON_FINITE = "non_finite"
    FORWARD = "forward"
    BACKWARD = "backward"
    GRADIENTS = "gradients"
    UPDATES = "updates"
    OPTIMIZER_STATE = "optimizer_state"
    UPDATE_PER_SHARD = "update_per_shard"
    BUFFERS = "buffers"
    LOST_WEIGHTS = "lost_weights"
    DATA_POSITION = "data_position"
    RNG_STATE = "rng_state"
    SCHEDULER = "scheduler"


def divergence(
    cause: Cause,
    summary: str,
    advice: str,
    *,
    step: int,
    parameters: Iterable[str] = (),
    ranks: Iterable[int] = (),
    details: Iterable[str] = (),
    **evidence: Any,
) -> Finding:
    return Finding(
        "strategy_divergence",
        Severity.ERROR,
        summary,
        advice,
        step=step,
        ranks=tuple(sorted(set(ranks))),
        parameters=tuple(dict.fromkeys(parameters)),
        evidence={"cause": cause.value, "details": list(details), **evidence},
        key=cause.value,
    )


def named(names: Sequence[str]) -> str:
    return phrases.listed(list(dict.fromkeys(names)))


def factor_text(factor: float) -> str:
    """`2`, `1/4` or `1.001`."""
    if 0 < factor < 0.6 and abs(1 / factor - round(1 / factor)) < 1e-3 / factor:
        return f"1/{round(1 / factor)}"
    return f"{factor:.5g}" if abs(factor - 1) < 0.1 else f"{factor:.3g}"


class Mismatch:
    """The parameters whose gradients or updates exceed their tolerance at one step."""

    def __init__(self, runs: Measurements, quantity: Quantity, at: int) -> None:
        self.runs, self.quantity, self.at, self.step = runs, quantity, at, runs.steps[at]
        self._table = runs.table(quantity)
        exceeds = self._table.distances[:, at] > self._table.tolerances[:, at]
        self._rows = {runs.params[row]: row for row in np.flatnonzero(exceeds)}
        self.params = list(self._rows)  # in the model's order

    def gaps(self, param: ComparedParam) -> Distances:
        if self.quantity is Quantity.MOMENTS:
            return param.moments[self.runs.differing_moments(param, self.at)[0]]
        return param.gradients if self.quantity is Quantity.GRADIENTS else param.updates

    def distance(self, param: ComparedParam) -> float:
        return float(self._table.distances[self._rows[param], self.at])

    def tolerance(self, param: ComparedParam) -> float:
        return float(self._table.tolerances[self._rows[param], self.at])

    def limit(self, param: ComparedParam) -> float:
        """The tolerance as an absolute distance."""
        return self.tolerance(param) * float(self._table.scales[self._rows[param], self.at])

    @property
    def multiples(self) -> list[ComparedParam]:
        return [param for param in self.params if self.gaps(param).all_multiples[self.at]]

    def ratios(self, params: Iterable[ComparedParam]) -> list[float]:
        return [self.gaps(param).ratio(self.at) for param in params]

    @property
    def is_everywhere(self) -> bool:
        """Nearly: a gradient that is all rounding error never exceeds its tolerance."""
        return len(self.params) >= 0.8 * len(self.runs.trained)

    def named(self, params: Sequence[ComparedParam] = ()) -> str:
        return named([name for param in params or self.params for name in param.pair.names])

    def finding(
        self,
        cause: Cause,
        summary: str,
        advice: str,
        first: Sequence[ComparedParam] = (),
        details: Iterable[str] = (),
        **evidence: Any,
    ) -> Finding:
        """`first` are the parameters to list ahead of the others."""
        # A wrong scale moves all alike, and rounding must not decide which one is named.
        furthest = sorted(self.params, key=lambda param: -float(f"{self.distance(param):.3g}"))
        worst = furthest[0]
        size = difference_text(self.distance(worst), self.tolerance(worst))
        extent = f"The {self.quantity} of {worst.label} {size}."
        if len(furthest) > 1:
            share = f"{len(furthest):,} of {len(self.runs.params):,} parameters"
            extent = f"{share} differ, and {worst.label} most. Its {self.quantity} {size}."
        is_seen = ~np.isnan(self._table.distances[:, : self.at]).all(0)
        if (unseen := self.runs.steps[max(np.flatnonzero(is_seen), default=0)] + 1) < self.step:
            extent += f" It may have begun at any step from {unseen} on."
        ranks = (p.ranks_beyond(self.gaps(p), self.at, self.limit(p)) for p in first or self.params)
        return divergence(
            cause,
            summary,
            advice,
            step=self.step,
            parameters=(name for param in (*first, *self.params) for name in param.pair.names),
            ranks=set().union(*ranks),
            details=[*details, extent],
            distances={param.label: self.distance(param) for param in furthest[:_MAX_DISTANCES]},
            tolerance=self.tolerance(worst),
            **evidence,
        )
