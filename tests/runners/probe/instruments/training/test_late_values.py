"""Real values that come late, as from a GPU. On the stand-in they come late and mean nothing."""

from pathlib import Path

import pytest

VARIANTS = Path(__file__).with_name("jobs") / "variants.py"
UNCOMPARED = ("time", "crc", "seconds", "spent")
LATE = """
import runpy, sys, time
from tracker.runners.probe import readback
from tracker.runners.probe.checksums import portable

class Delayed(readback.Late):
    def ready(self):
        return time.monotonic() > self.due

def fetch(convert, *tensors):
    late = Delayed(convert, [tensor.detach().clone() for tensor in tensors])
    late.due = time.monotonic() + 0.3
    return late

original = readback.fetch
for name, module in list(sys.modules.items()):
    if name.startswith("tracker.") and vars(module).get("fetch") is original:
        module.fetch = fetch
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("style", "ranks"),
    [("ddp", 2), ("fsdp", 2), ("scaled", 0), ("scaled_and_fused", 0), ("two_optimizers", 0)],
)
def test_the_log_is_the_same_when_values_come_late(record, tmp_path, style, ranks):
    (tmp_path / "late.py").write_text(LATE)
    options = {"ranks": ranks, "env": {"TRACKER_KERNEL": "torch"}}
    runs = (
        record(VARIANTS, style, **options),
        record(tmp_path / "late.py", VARIANTS, style, **options),
    )
    for kind in ("baseline", "step", "overflow", "settings", "instrument_failed"):
        prompt, late = (
            [{k: v for k, v in event.items() if k not in UNCOMPARED} for event in run.events(kind)]
            for run in runs
        )
        assert prompt == late
    steps = runs[1].events("step")
    assert len(steps) == 4 and steps[0]["time"] > runs[1].events("process")[0]["time"] + 0.25
