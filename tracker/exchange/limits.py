"""The most that an import takes. docs/import-export.md states each of these."""

MIB, GIB = 1 << 20, 1 << 30

RECORD_BYTES = 64 * MIB  # a line of text, a TensorBoard event or a YAML file
TABLE_BYTES = GIB  # a table is held in memory, since its runs may be interleaved
TABLE_ROWS = 10_000_000
KEYS = 100_000  # in one run, and in one config
NESTING = 32
ARCHIVE_BYTES = 256 * GIB  # unpacked
ARCHIVE_FILES = 1_000_000
