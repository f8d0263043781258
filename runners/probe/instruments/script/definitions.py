"""What `define_metric` says about a metric's chart."""

from __future__ import annotations

from typing import Any

from ...core import Probe
from ...events import DefineMetricEvent


def define_chart(
    probe: Probe | None, name: Any, step_metric: Any, step_sync: Any, hidden: Any, overwrite: Any
) -> DefineMetricEvent:
    """Records it, given a probe. As in W&B, the result can be another call's `step_metric`."""
    event = DefineMetricEvent(
        name=str(name),
        step_metric=str(getattr(step_metric, "name", step_metric)) if step_metric else None,
        step_sync=None if step_sync is None else bool(step_sync),
        hidden=None if hidden is None else bool(hidden),
        overwrite=bool(overwrite),
    )
    if probe and (event.step_metric or overwrite or (step_sync, hidden) != (None, None)):
        probe.emit(event)
    return event
