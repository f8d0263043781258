"""The most that an import takes. docs/import-export.md states each of these."""

from tracker.runners.probe import limits as log_limits

RECORD_BYTES = (
    log_limits.RECORD_BYTES
)  # a line of text, a TensorBoard or W&B record, or a YAML file
TABLE_BYTES = 1 << 30  # a table is held in memory, since its runs may be interleaved
TABLE_ROWS = 50_000_000
KEYS = log_limits.KEYS  # in one run, and in one config
NESTING = log_limits.NESTING
RANKS = 1_000_000  # and attempts, in an archive's run
