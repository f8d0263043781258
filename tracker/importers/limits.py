"""The most that an import takes. docs/import-export.md states each of these."""

from tracker.runners.probe import limits as log_limits

RECORD_BYTES = log_limits.RECORD_BYTES  # a line of text, a TensorBoard event or a YAML file
TABLE_BYTES = 1 << 30  # a table is held in memory, since its runs may be interleaved
TABLE_ROWS = 10_000_000
KEYS = log_limits.KEYS  # in one run, and in one config
NESTING = log_limits.NESTING
RANKS = 1_000_000  # and attempts, in an archive's run


def size(amount: int) -> str:
    """As in `64 MiB`."""
    return f"{amount / 2**30:,.4g} GiB" if amount >= 2**30 else f"{amount / 2**20:.4g} MiB"
