"""The most that a log holds, whoever writes it. docs/reliability.md states each of these."""

RECORD_BYTES = 64 << 20
KEYS = 100_000  # that one process logs, or one imported run has
KEY_LENGTH = 1_000
NESTING = 32
CONFIG_VALUES = 1_000_000
