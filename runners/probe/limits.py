"""The most that a log holds, whoever writes it. docs/reliability.md and media.md state these."""

RECORD_BYTES = 64 << 20
KEYS = 100_000  # that one process logs, or one imported run has
KEY_LENGTH = 1_000
NESTING = 32
CONFIG_VALUES = 1_000_000
TABLE_ROWS = 200_000  # of one logged table
FILE_BYTES = 512 << 20  # of a sound, a video, a figure or a saved file
SAVED_FILES, SAVED_BYTES = 10_000, 2 << 30  # that one process keeps copies of
