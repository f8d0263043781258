"""What a comparison concludes, and the figures behind it."""

import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from tracker.analysis.findings import Finding
from tracker.runners.probe.log import spell_non_finite


def percent(fraction: float) -> str:
    """To two digits, and never with an exponent: `48%`, `0.02%`."""
    if not 0 < fraction < math.inf:
        return f"{fraction:.0%}"
    decimals = max(0, 1 - math.floor(math.log10(100 * fraction)))
    text = f"{100 * fraction:,.{decimals}f}"
    return f"{text.rstrip('0').rstrip('.') if decimals else text}%"


def difference_text(distance: float, tolerance: float | None) -> str:
    """What follows `The gradients of x`, say."""
    if not math.isfinite(distance):
        return "are not finite"
    size = f"differ by {percent(distance)} of their norm" if distance else "are equal"
    if tolerance is None:
        return f"{size}; here rounding could explain any difference"
    return f"{size}; rounding explains up to {percent(tolerance)}"


class Verdict(StrEnum):
    MATCH = "match"
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_code(self) -> int:
        return {Verdict.MATCH: 0, Verdict.DIVERGED: 1, Verdict.INCONCLUSIVE: 3}[self]


class Quantity(StrEnum):
    WEIGHTS = "weights"  # at step 0
    GRADIENTS = "gradients"
    UPDATES = "updates"
    MOMENTS = "moments"  # an optimizer's state, such as exp_avg or momentum_buffer


@dataclass(frozen=True)
class ComparedRun:
    id: str
    name: str
    world_size: int
    steps: int
    # (step, loss), averaged over ranks and brought to the reference's scale. Long runs are thinned.
    losses: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Distance:
    """How far one parameter is from the reference's at one step, relative to its size."""

    parameter: str
    step: int
    quantity: Quantity
    distance: float
    tolerance: float | None  # None where it is not judged, since rounding could explain anything

    @property
    def exceeds(self) -> bool:
        return self.tolerance is not None and self.distance > self.tolerance

    def __str__(self) -> str:
        what = f"the {self.quantity} of {self.parameter}"
        return f"At step {self.step:,} {what} {difference_text(self.distance, self.tolerance)}."


@dataclass(frozen=True)
class Match:
    reference: str  # as `Distance.parameter` has it
    candidate: str
    by: str  # "name", "content", "order" or "mapping"
    layout: str  # "whole", "2 shards by rows", ...


@dataclass(frozen=True)
class Unmatched:
    run: str  # "reference" or "candidate"
    parameter: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Difference:
    section: str  # "config", "code", "versions", "optimizer" or "environment"
    key: str
    reference: Any
    candidate: Any


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    summary: str
    reference: ComparedRun
    candidate: ComparedRun
    advice: str = ""  # what to change, unless the runs match
    reason: str | None = None  # why it is `inconclusive`
    findings: tuple[Finding, ...] = ()  # the first divergence; empty unless `diverged`
    notes: tuple[str, ...] = ()  # what was not checked, and what was allowed for
    precision: str | None = None  # the dtype that the tolerance follows from
    matches: tuple[Match, ...] = ()  # in the reference's order
    unmatched: tuple[Unmatched, ...] = ()
    differences: tuple[Difference, ...] = ()
    distances: tuple[Distance, ...] = ()

    def to_json(self) -> dict[str, Any]:
        findings = [finding.to_json() for finding in self.findings]
        plain: dict[str, Any] = spell_non_finite(asdict(self) | {"findings": findings})
        return plain
