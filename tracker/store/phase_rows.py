"""A step's times by phase, as rows."""

from collections.abc import Iterator, Sequence

from tracker.runners.probe.events import StepEvent
from tracker.store.connection import Row
from tracker.store.schema import PHASE_COLUMNS


def phase_rows(event: StepEvent) -> Iterator[Row]:
    """Older logs have only the milliseconds that the straggler detector reads."""
    if event.phases:
        yield _phase_row(event.step, event.phases, on_gpu=False)
    elif event.spent and event.step > 1:
        yield _phase_row(event.step, _from_milliseconds(event.spent), on_gpu=False)
    for timed in filter(None, event.device_phases):
        yield _phase_row(timed[0], timed[1:], on_gpu=True)
    for timed in () if event.device_phases else filter(None, event.device_spent):
        yield _phase_row(timed[0], _from_milliseconds(timed[1:]), on_gpu=True)


def _from_milliseconds(spent: Sequence[int]) -> list[int]:
    return [*(1000 * part for part in spent[:5]), 0]


def _phase_row(step: int, microseconds: Sequence[int], on_gpu: bool) -> Row:
    return dict(zip(PHASE_COLUMNS, microseconds, strict=False)) | {"step": step, "on_gpu": on_gpu}
