"""Collects rows and loads them into the working copy in batches.

Rows reach DuckDB as JSON. That keeps NaN, turns a value that does not fit its column into NULL,
and spares each sync the second that importing Arrow and pandas would take.
"""

import json
import math
import secrets
from collections import defaultdict
from pathlib import Path

import msgspec

from tracker.runners.probe.log import spell_non_finite
from tracker.store.connection import Connection, Row, literal, literals, utf8
from tracker.store.schema import Table

# Types that travel as another: what is sent, and how it is turned back.
_SENT_AS = {
    "TIMESTAMP": ("DOUBLE", "try(make_timestamp(({} * 1e6)::BIGINT))"),
    "BLOB": ("VARCHAR", "from_base64({})"),
    # As their bits, which keeps NaN and is faster.
    "FLOAT[]": ("UINTEGER[]", "list_transform({}, lambda bits: bits::BIT::FLOAT)"),
}


class Loader:
    def __init__(self, connection: Connection, scratch: Path) -> None:
        self._connection = connection
        # DuckDB reads a path as a pattern, so under `a[1]` a fixed name could match one in `a1`.
        self._file = scratch / f"{secrets.token_hex(8)}.json"
        self._lines: dict[Table, list[bytes]] = defaultdict(list)
        self._cleared: dict[Table, list[str]] = defaultdict(list)
        self.pending_bytes = 0

    def add(self, table: Table, row: Row) -> None:
        for column in table.doubles:  # msgspec would write NaN and the infinities as null
            if isinstance(value := row.get(column), float) and not math.isfinite(value):
                row[column] = spell_non_finite(value)
        try:
            line = msgspec.json.encode(row)
        except (UnicodeEncodeError, TypeError):  # a lone surrogate, a NumPy float, None as a key
            line = utf8(json.dumps(row, ensure_ascii=False))
        self._lines[table].append(line)
        self.pending_bytes += len(line)

    def clear(self, table: Table, run_id: str) -> None:
        """Drop a run's stored rows. Call it before adding the ones that replace them."""
        self._cleared[table].append(run_id)

    def flush(self) -> set[Table]:
        """Load what has been collected, and return the tables that grew."""
        for table, runs in self._cleared.items():
            of_runs = f"run_id IN (SELECT unnest({literals(runs)}))"
            self._connection.execute(f"DELETE FROM internal.{table.name} WHERE {of_runs}")
        for table, lines in self._lines.items():
            self._insert(table, lines)
        grown = set(self._lines)
        self._cleared.clear()
        self._lines.clear()
        self.pending_bytes = 0
        return grown

    def _insert(self, table: Table, lines: list[bytes]) -> None:
        self._file.write_bytes(b"\n".join(lines))
        sent, values = [], []
        for name, kind in table.types.items():
            sent_as, conversion = _SENT_AS.get(kind, (kind, "{}"))
            sent.append(f"'{name}': '{sent_as}'")
            values.append(conversion.format(f'"{name}"') + f' AS "{name}"')
        self._connection.execute(
            f"""INSERT INTO internal.{table.name} BY NAME SELECT {", ".join(values)}
            FROM read_json({literal(self._file)}, columns = {{{", ".join(sent)}}},
                format = 'newline_delimited', ignore_errors = true, hive_partitioning = false,
                maximum_object_size = {max(1 << 20, 2 * max(map(len, lines)))})
            WHERE run_id IS NOT NULL"""
        )
