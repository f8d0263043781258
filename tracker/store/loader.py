"""Collects rows and loads them into the working copy in batches.

Rows reach DuckDB as JSON, which keeps NaN and turns a value that does not fit its column into NULL.
Arrays go beside it through Arrow, built from their bytes: `pyarrow.array` would import pandas.
"""

import json
import math
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracker.logs.metric_values import NO_STEP
from tracker.runners.probe.log import spell_non_finite
from tracker.store.connection import Connection, Row, literal, literals, utf8
from tracker.store.schema import Table

# Types that travel as another: what is sent, and how it is turned back.
_SENT_AS = {
    "TIMESTAMP": ("DOUBLE", "try(make_timestamp(({} * 1e6)::BIGINT))"),
    "BLOB": ("VARCHAR", "from_base64({})"),
}
_encode = msgspec.json.Encoder().encode


class Labels(NamedTuple):
    """Many texts, as positions among a few."""

    texts: list[str]
    positions: NDArray[Any]


class Bulk(dict[str, Any]):
    """A row that holds lists, arrays or `Labels`.

    In columns that are no lists, they are of one length, and stand for that many rows.
    """


_FORMS = frozenset({list, np.ndarray, Labels})
_Forms = tuple[tuple[str, type], ...]  # of the columns of a `Bulk` that have one


@dataclass
class _Batch:
    lines: list[bytes] = field(default_factory=list)
    arrays: dict[str, list[NDArray[Any]]] = field(default_factory=lambda: defaultdict(list))


class Loader:
    def __init__(self, connection: Connection, scratch: Path) -> None:
        self._connection = connection
        # DuckDB reads a path as a pattern, so under `a[1]` a fixed name could match one in `a1`.
        self._file = scratch / f"{secrets.token_hex(8)}.json"
        self._batches: dict[tuple[Table, _Forms], _Batch] = defaultdict(_Batch)
        self._cleared: dict[Table, list[str]] = defaultdict(list)
        self.pending_bytes = 0

    def add(self, table: Table, row: Row) -> None:
        batch = self._take_arrays(table, row) if type(row) is Bulk else self._batches[table, ()]
        for column in table.doubles:  # msgspec would write NaN and the infinities as null
            if (value := row.get(column)) and not _is_finite(value):
                row[column] = spell_non_finite(value)
        try:
            line = _encode(row)
        except (UnicodeEncodeError, TypeError):  # a lone surrogate, a NumPy float, None as a key
            line = utf8(json.dumps(row, ensure_ascii=False))
        batch.lines.append(line)
        self.pending_bytes += len(line)

    def _take_arrays(self, table: Table, row: Bulk) -> _Batch:
        """Rows that have the same forms are loaded together."""
        forms = tuple([(name, type(value)) for name, value in row.items() if type(value) in _FORMS])
        batch = self._batches[table, forms]
        for name, form in forms:
            if form is not list:
                row[name], array = row[name] if form is Labels else (None, row[name])
                batch.arrays[name].append(array)
                self.pending_bytes += array.nbytes
        return batch

    def clear(self, table: Table, run_id: str) -> None:
        """Drop a run's stored rows. Call it before adding the ones that replace them."""
        self._cleared[table].append(run_id)

    def flush(self) -> set[Table]:
        """Load what has been collected, and return the tables that grew."""
        for table, runs in self._cleared.items():
            of_runs = f"run_id IN (SELECT unnest({literals(runs)}))"
            self._connection.execute(f"DELETE FROM internal.{table.name} WHERE {of_runs}")
        for (table, forms), batch in self._batches.items():
            self._insert(table, dict(forms), batch)
        grown = {table for table, _ in self._batches}
        self._cleared.clear()
        self._batches.clear()
        self.pending_bytes = 0
        return grown

    def _insert(self, table: Table, forms: dict[str, type], batch: _Batch) -> None:
        sent, items, values = {}, [], []
        for name, kind in table.types.items():
            form, (sent[name], conversion) = forms.get(name), _SENT_AS.get(kind, (kind, "{}"))
            item = f'"{name}"' if form in (None, list) else f'"{name} array"'
            if form and not kind.endswith("[]"):
                sent[name], item = f"{sent[name]}[]", f"unnest({item})"
            if form is Labels:
                item = f'"{name}"[{item} + 1]'
            elif form is np.ndarray and kind == "BIGINT":
                conversion = f"nullif({{}}, {NO_STEP})"
            items.append(f'{item} AS "{name}"')
            values.append(conversion.format(f'"{name}"') + f' AS "{name}"')
        source = self._with_arrays(batch, sent) if batch.arrays else self._as_file(batch, sent)
        self._connection.execute(
            f"""INSERT INTO internal.{table.name} BY NAME SELECT {", ".join(values)}
            FROM (SELECT {", ".join(items)} FROM {source} WHERE run_id IS NOT NULL)"""
        )
        if batch.arrays:
            self._connection.unregister("batch")

    def _as_file(self, batch: _Batch, types: dict[str, str]) -> str:
        self._file.write_bytes(b"\n".join(batch.lines))
        return f"""read_json({literal(self._file)}, columns = {types},
            format = 'newline_delimited', ignore_errors = true, hive_partitioning = false,
            maximum_object_size = {max(1 << 20, 2 * max(map(len, batch.lines)))})"""

    def _with_arrays(self, batch: _Batch, types: dict[str, str]) -> str:
        import pyarrow as pa  # takes 40 ms, which most of the syncs of a small run are spared

        def starts(parts: list[Any]) -> pa.Buffer:
            return pa.py_buffer(np.cumsum([0, *map(len, parts)], dtype=np.int64))

        count, text = len(batch.lines), pa.py_buffer(b"".join(batch.lines))
        lines = pa.Array.from_buffers(pa.large_string(), count, [None, starts(batch.lines), text])
        columns = {"json line": lines}
        for name, arrays in batch.arrays.items():
            joined = np.concatenate(arrays)
            kind = pa.from_numpy_dtype(joined.dtype)
            items = pa.Array.from_buffers(kind, len(joined), [None, pa.py_buffer(joined)])
            columns[f"{name} array"] = pa.Array.from_buffers(
                pa.large_list(kind), count, [None, starts(arrays)], children=[items]
            )
        table = pa.Table.from_arrays(list(columns.values()), list(columns))
        self._connection.register("batch", table)
        fields = f'from_json("json line", {literal(json.dumps(types))})'
        return f"(SELECT *, unnest({fields}) FROM batch)"


def _is_finite(value: Any) -> bool:
    """Of a number, or of all in a list. In doubt it is not."""
    try:
        return math.isfinite(sum(value) if type(value) is list else value)
    except (OverflowError, TypeError):
        return False
