"""The one kind that the checks of this folder report."""

from tracker.detectors.base import FindingKind

REPEATED_DATA = FindingKind(
    "repeated_data",
    meaning="Shuffled epochs repeat their order, a loader's workers repeat each other, or the "
    "ranks' shards overlap.",
    remedy="Call `set_epoch`, split the stream by worker, or give every rank's sampler one seed.",
)
