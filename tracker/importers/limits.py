"""The most that an import takes. docs/import-export.md states each of these."""

from tracker.runners.probe import limits as of_a_log

MIB, GIB = 1 << 20, 1 << 30

RECORD_BYTES = of_a_log.RECORD_BYTES  # a line of text, a TensorBoard event or a YAML file
TABLE_BYTES = GIB  # a table is held in memory, since its runs may be interleaved
TABLE_ROWS = 10_000_000
KEYS = of_a_log.KEYS  # in one run, and in one config
NESTING = of_a_log.NESTING
ARCHIVE_BYTES = 256 * GIB  # unpacked
ARCHIVE_FILES = 1_000_000
RANKS = 1_000_000  # and attempts, in an archive's run
