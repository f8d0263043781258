"""Keeps the database small by sealing the rows of large tables into segments.

A segment is a Parquet file with one run's rows of one table. It is never rewritten.
"""

import contextlib
import math
import os
import random
import secrets
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from urllib.parse import quote

import duckdb

from tracker.store.connection import Connection, literal, literals
from tracker.store.files import fsync
from tracker.store.schema import CHECKSUM_LISTS, LARGE_TABLES, NORM_LISTS, Table

# In rows of about 20 bytes: when a table is sealed, and when an ended run's share of it is.
TABLE_LIMIT = 200_000
RUN_LIMIT = 10_000
_COST_OF_A_FILE = 64 << 10  # opening one takes as long as reading this many bytes


class Segments:
    """Each large table has a view, `all_<table>`, over its own rows and its sealed ones."""

    def __init__(self, connection: Connection, folder: Path) -> None:
        self._connection = connection
        self._folder = folder
        self.changed: set[Table] = set()  # tables whose view is out of date

    def seal(self, tables: Iterable[Table], ended: Collection[str] = ()) -> None:
        for table in LARGE_TABLES.intersection(tables):
            weights = self._connection.execute(
                f"SELECT run_id, coalesce(sum({table.weight}), 0) "
                f"FROM internal.{table.name} GROUP BY run_id"
            ).fetchall()
            full = sum(weight for _, weight in weights) > TABLE_LIMIT
            runs = [run for run, weight in weights if full or (run in ended and weight > RUN_LIMIT)]
            for run_id in runs:
                self._write(table, run_id)
            if runs:
                self._connection.execute(
                    f"DELETE FROM internal.{table.name} WHERE run_id IN {literals(runs)}"
                )
                self.changed.add(table)

    def _write(self, table: Table, run_id: str) -> None:
        name = f"{folder_of(table, run_id)}/{secrets.token_hex(8)}.parquet"
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = 2048 if table in (CHECKSUM_LISTS, NORM_LISTS) else 122_880
        self._connection.execute(
            f"""COPY (FROM internal.{table.name} WHERE run_id = {literal(run_id)}
                ORDER BY {table.order})
            TO {literal(path)} (FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE {rows})"""
        ).fetchall()
        fsync(path)
        crc = zlib.crc32(path.read_bytes())
        self._connection.execute(
            "INSERT INTO internal.segments BY NAME SELECT "
            f"{literal(run_id)} AS run_id, '{table.name}' AS table_name, {literal(name)} AS path, "
            f"{crc} AS crc, version_num AS revision FROM internal.alembic_version"
        )

    def drop(self, run_id: str, tables: Iterable[Table]) -> None:
        by_name = {table.name: table for table in tables}
        dropped = self._connection.execute(
            f"DELETE FROM internal.segments WHERE run_id = {literal(run_id)} "
            f"AND table_name IN {literals(by_name)} RETURNING table_name"
        ).fetchall()
        self.changed.update(by_name[name] for (name,) in dropped)

    def define_views(self) -> None:
        # A folder above the store such as `lr=0.1` would be read as a column, and replace ours.
        hive = "true, hive_types = {'run_id': VARCHAR}" if "=" not in str(self._folder) else "false"
        for table in self.changed:
            # Files of one revision have the same columns, so DuckDB need open only those it reads.
            revisions = self._connection.execute(
                "SELECT list(path ORDER BY rowid) FROM internal.segments "
                f"WHERE table_name = '{table.name}' GROUP BY revision"
            ).fetchall()
            sources = [
                f"FROM read_parquet({literals(self._folder / name for name in names)}, "
                f"hive_partitioning = {hive})"
                for (names,) in revisions
            ]
            union = " UNION ALL BY NAME ".join([*sources, f"FROM internal.{table.name}"])
            self._connection.execute(f"CREATE OR REPLACE VIEW {table.all_rows} AS {union}")

    def listed(self) -> dict[str, int]:
        """Each file's name, and its CRC."""
        return dict(self._connection.execute("SELECT path, crc FROM internal.segments").fetchall())

    def check(self, max_bytes: float = math.inf) -> None:
        """Raises, as DuckDB would, if a file is damaged. `max_bytes` makes it a random sample."""
        files = list(self.listed().items())
        random.Random().shuffle(files)
        for name, crc in files:
            path = self._folder / name
            try:
                if (size := path.stat().st_size) <= max_bytes:
                    max_bytes -= size
                    if zlib.crc32(path.read_bytes()) != crc:
                        raise duckdb.IOException(f"{path} has changed")
            except OSError as error:
                raise duckdb.IOException(str(error)) from error
            if (max_bytes := max_bytes - _COST_OF_A_FILE) <= 0:
                return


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
