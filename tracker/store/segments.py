"""Keeps the database small by sealing the rows of large tables into segments.

A segment is a Parquet file with rows of one table: those of one run, or of many runs that have few.
Each file costs every query of its view some time, so none is small. A file never changes.
"""

import contextlib
import math
import os
import random
import secrets
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from urllib.parse import quote

import duckdb

from tracker.store.connection import Connection, among, literal, literals
from tracker.store.files import fsync
from tracker.store.schema import (
    CHECKSUM_LISTS,
    LARGE_TABLES,
    MEDIA,
    METRICS,
    NORM_LISTS,
    STEPS,
    Table,
)

# In rows of about 20 bytes: when a table is sealed, and when a run's share of it gets its own file.
TABLE_LIMIT = 200_000
RUN_LIMIT = 50_000
HISTORY_TABLES = (METRICS, MEDIA, STEPS)
_SHARED = "shared"  # the folder of a table's files that hold several runs
_COST_OF_A_FILE = 64 << 10  # opening one takes as long as reading this many bytes


class Segments:
    """Each large table has a view, `all_<table>`, over its own rows and its sealed ones."""

    def __init__(self, connection: Connection, folder: Path) -> None:
        self._connection = connection
        self._folder = folder
        self.changed: set[Table] = set()  # tables whose view is out of date
        self._outdated: dict[str, Table] = {}  # files that hold rows of a dropped run

    def seal(self, tables: Iterable[Table], ended: Collection[str] = ()) -> None:
        """Those of `tables` that are full, and the large shares of the runs that have `ended`."""
        for table in LARGE_TABLES.intersection(tables):
            source = f"FROM internal.{table.name}"
            [(total,)] = self._connection.execute(f"SELECT sum({table.weight}) {source}").fetchall()
            full = (total or 0) > TABLE_LIMIT
            if not (full or (ended and (total or 0) > RUN_LIMIT)):
                continue
            own = self._connection.execute(
                f"""SELECT run_id, sum({table.weight}) AS weight {source}
                WHERE {"true" if full else among("run_id", list(ended))}
                GROUP BY run_id HAVING weight > {min(RUN_LIMIT, TABLE_LIMIT // 4)}"""
            ).fetchall()
            for run_id, _ in own:
                self._move(table, folder_of(table, run_id), f"run_id = {literal(run_id)}")
            if full and total - sum(weight for _, weight in own) > TABLE_LIMIT // 2:
                self._move(table, f"{table.name}/{_SHARED}", "true")

    def _move(self, table: Table, folder: str, where: str) -> None:
        rows = f"FROM internal.{table.name} WHERE {where}"
        if table in HISTORY_TABLES:
            self._connection.execute(f"INSERT INTO internal.ends BY NAME {ends_of(table, where)}")
        order = f"run_id, {table.order}" if _is_shared(folder) else table.order
        name, crc = self._write(table, folder, f"{rows} ORDER BY {order}")
        self._connection.execute(
            f"""INSERT INTO internal.segments BY NAME SELECT run_id, '{table.name}' AS table_name,
                {literal(name)} AS path, {crc} AS crc, version_num AS revision
            FROM (SELECT DISTINCT run_id {rows}), internal.alembic_version;
            DELETE {rows}"""
        )

    def _write(self, table: Table, folder: str, query: str) -> tuple[str, int]:
        """The new file's name, and its CRC."""
        name = f"{folder}/{secrets.token_hex(8)}.parquet"
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rows, level = 16_384 if _is_shared(name) else 122_880, 3
        if table in (CHECKSUM_LISTS, NORM_LISTS):  # no effort makes their numbers smaller
            rows, level = 2048, 1
        self._connection.execute(
            f"""COPY ({query}) TO {literal(path)} (FORMAT parquet, PARQUET_VERSION v2,
                COMPRESSION zstd, COMPRESSION_LEVEL {level}, ROW_GROUP_SIZE {rows})"""
        ).fetchall()
        fsync(path)
        self.changed.add(table)
        return name, zlib.crc32(path.read_bytes())

    def drop(self, run_id: str, tables: Iterable[Table]) -> None:
        by_name = {table.name: table for table in tables}
        dropped = self._connection.execute(
            f"DELETE FROM internal.segments WHERE run_id = {literal(run_id)} "
            f"AND {among('table_name', list(by_name))} RETURNING path, table_name"
        ).fetchall()
        self._outdated.update((path, by_name[name]) for path, name in dropped)
        self.changed.update(by_name[name] for _, name in dropped)

    def finish(self) -> None:
        """Replace each shared file that holds a dropped run, and bring the views up to date."""
        listed = self.listed() if self._outdated else {}
        for old, table in self._outdated.items():
            if old in listed:
                self._check_file(old, listed[old])  # or its damage would get a valid CRC
                of_file = f"path = {literal(old)}"
                kept = f"""FROM {self._read([old])}
                    WHERE run_id IN (SELECT run_id FROM internal.segments WHERE {of_file})
                    ORDER BY file_row_number"""
                name, crc = self._write(table, os.path.dirname(old), kept)
                self._connection.execute(
                    f"UPDATE internal.segments SET path = {literal(name)}, crc = {crc} "
                    f"WHERE {of_file}"
                )
        for table in self.changed:
            self._define_view(table)

    def _define_view(self, table: Table) -> None:
        # Files of one revision have the same columns, so DuckDB need open only those it reads.
        alike: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for name, revision in self._connection.execute(
            f"SELECT path, revision FROM internal.segments WHERE table_name = '{table.name}' "
            "GROUP BY ALL ORDER BY min(rowid)"
        ).fetchall():
            alike[revision, _is_shared(name)].append(name)
        sources = [*map(self._read, alike.values()), f"internal.{table.name}"]
        union = " UNION ALL BY NAME ".join(f"FROM {source}" for source in sources)
        self._connection.execute(f"CREATE OR REPLACE VIEW {table.all_rows} AS {union}")

    def _read(self, names: list[str]) -> str:
        # A folder above the store such as `lr=0.1` would be read as a column, and replace ours.
        by_folder = "=" not in str(self._folder) and not _is_shared(names[0])
        hive = "true, hive_types = {'run_id': VARCHAR}" if by_folder else "false"
        paths = literals(self._folder / name for name in names)
        return f"read_parquet({paths}, hive_partitioning = {hive})"

    def listed(self) -> dict[str, int]:
        """Each file's name, and its CRC."""
        query = "SELECT DISTINCT path, crc FROM internal.segments"
        return dict(self._connection.execute(query).fetchall())

    def check(self, max_bytes: float = math.inf) -> None:
        """Raises, as DuckDB would, if a file is damaged. `max_bytes` makes it a random sample."""
        files = list(self.listed().items())
        random.Random().shuffle(files)
        for name, crc in files:
            max_bytes -= self._check_file(name, crc, max_bytes) + _COST_OF_A_FILE
            if max_bytes <= 0:
                return

    def _check_file(self, name: str, crc: int, max_bytes: float = math.inf) -> int:
        """The bytes that it read: none of a larger file."""
        path = self._folder / name
        try:
            if (size := path.stat().st_size) > max_bytes:
                return 0
            if zlib.crc32(path.read_bytes()) != crc:
                raise duckdb.IOException(f"{path} has changed")
        except OSError as error:
            raise duckdb.IOException(str(error)) from error
        return size


def ends_of(table: Table, where: str) -> str:
    """Rows for `ENDS`, from those that one of the `HISTORY_TABLES` has yet to seal."""
    step, counts = ("attempt_step", "step > 0") if table is STEPS else ("coalesce(step, 0)", "true")
    return f"""SELECT run_id, attempt, min(rank) AS rank, {table is not STEPS} AS is_logged,
        max({step}) AS step, max(time) AS time
        FROM internal.{table.name} WHERE {counts} AND {where}
        GROUP BY run_id, attempt, rank IS NULL"""


def _is_shared(name: str) -> bool:
    return name.split("/")[1] == _SHARED


def folder_of(table: Table, run_id: str) -> str:
    """Named as Hive would, so that a query on one run opens no other run's files."""
    return f"{table.name}/run_id={quote(run_id, safe='')}"


def delete_unlisted(folder: Path, listed: Collection[str]) -> None:
    """Delete the files of deleted runs, and those that a killed sync left behind."""
    for parent, _, names in os.walk(folder, topdown=False):
        inside = os.path.relpath(parent, folder)
        unlisted = [name for name in names if f"{inside}/{name}" not in listed]
        with contextlib.suppress(OSError):
            for name in unlisted:
                os.unlink(os.path.join(parent, name))
            if len(unlisted) == len(names):
                os.rmdir(parent)
