"""The one kind that the detectors of this folder report."""

from tracker.detectors.base import FindingKind

MEMORY_GROWTH = FindingKind(
    "memory_growth",
    meaning="Host or GPU memory grows with the steps, or checkpoints are filling their disk.",
    remedy="Keep numbers instead of tensors from each step; delete old checkpoints.",
)
