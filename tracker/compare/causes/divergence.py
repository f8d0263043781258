"""The finding that every cause is told in."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

from tracker.analysis import phrases
from tracker.analysis.findings import Finding, Kind, Severity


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
        Kind.STRATEGY_DIVERGENCE,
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
