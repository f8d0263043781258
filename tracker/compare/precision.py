"""The coarsest arithmetic in a comparison, and the rounding error that follows from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from tracker.compare.recording import Recording

# Per dtype: its unit roundoff, and how far correct gradients may be apart on equal weights.
_DTYPES = {
    "float32": (2.0**-24, 2e-4),
    "tfloat32": (2.0**-11, 0.02),
    "float16": (2.0**-11, 0.02),
    "bfloat16": (2.0**-8, 0.06),
}
SKETCH_ERROR = 2e-6  # of a sketch itself, which is summed and stored in float32


def roundoff(dtype: str) -> float:
    return _DTYPES.get(dtype, _DTYPES["float32"])[0]


def weight_tolerance(*dtypes: str) -> float:
    """Equal weights differ only by the sketch's error, or by a cast."""
    cast = 4 * max(map(roundoff, dtypes)) if len(set(dtypes)) > 1 else 0
    return 10 * SKETCH_ERROR + cast


@dataclass(frozen=True)
class Precision:
    dtype: str
    tolerance: float
    kinks: bool  # a ReLU or the like, where the least change can switch a gradient on or off
    clips_on_cpu: bool

    @classmethod
    def of(cls, runs: Iterable[Recording], tolerance: float | None = None) -> Self:
        dtypes, kinks, clips = {"float32"}, False, False
        for rank in (rank for run in runs for rank in run.ranks.values()):
            dtypes.update(row[3] for event in rank.outputs[:8] for row in event["modules"])
            for step in list(rank.sketched.values())[:5]:
                event = step.event
                dtypes.update(parameter.dtype for parameter in step.table.parameters)
                dtypes.update([event.get("autocast", ""), *event.get("compute_dtypes", ())])
                kinks |= event.get("kinks", False)
                clips |= event.get("clipped", False) and rank.device == "cpu"
        dtype = next(dtype for dtype in reversed(_DTYPES) if dtype in dtypes)
        return cls(dtype, _DTYPES[dtype][1] if tolerance is None else tolerance, kinks, clips)

    @property
    def is_full(self) -> bool:
        return self.dtype == "float32"
