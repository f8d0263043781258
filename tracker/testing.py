"""`tracker.assert_equivalent`, for users' test suites."""

from collections.abc import Mapping
from typing import Any

import click

from tracker.compare import Comparison, Verdict, compare_named
from tracker.render.comparison import report_text


def assert_equivalent(
    reference: Any,
    candidate: Any,
    *,
    mapping: Mapping[str, str] | None = None,
    calibration: Any = None,
    tolerance: float | None = None,
) -> Comparison:
    """Raise AssertionError with the report of `tracker compare`, unless the runs match.

    A run is a name, an id, `latest`, what `tracker.init` returned, or a fingerprint's path.
    """
    __tracebackhide__ = True
    comparison = compare_named(reference, candidate, mapping, calibration, tolerance)
    if comparison.verdict is not Verdict.MATCH:
        raise AssertionError(click.unstyle(report_text(comparison)))
    return comparison
