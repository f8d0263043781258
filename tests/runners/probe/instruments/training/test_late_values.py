"""Real values that come late, as from a GPU. On the stand-in they come late and mean nothing."""

from pathlib import Path

import pytest

VARIANTS = Path(__file__).with_name("jobs") / "variants.py"
UNCOMPARED = ("time", "seconds", "spent", "phases")


@pytest.mark.parametrize(
    ("style", "ranks"),
    [("ddp", 2), ("fsdp", 2), ("scaled", 0), ("scaled_and_fused", 0), ("two_optimizers", 0)],
)
def test_the_log_is_the_same_when_values_come_late(record, style, ranks):
    options = {"ranks": ranks, "env": {"TRACKER_KERNEL": "torch"}}
    runs = (
        record(VARIANTS, style, **options),
        record(VARIANTS.with_name("late.py"), "seconds", VARIANTS, style, **options),
    )
    for kind in ("baseline", "step", "overflow", "settings", "instrument_failed"):
        prompt, late = (
            [
                {k: v for k, v in event.as_dict().items() if k not in UNCOMPARED}
                for event in run.events(kind)
            ]
            for run in runs
        )
        assert prompt == late
    steps = runs[1].events("step")
    assert len(steps) == 4 and steps[0].time > runs[1].events("process")[0].time + 0.25
