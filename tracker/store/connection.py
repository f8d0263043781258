"""Opens DuckDB the same way everywhere, and writes values as SQL."""

import json
import re
import secrets
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import duckdb

Connection = duckdb.DuckDBPyConnection
Row = dict[str, Any]
Parameters = Sequence[Any] | Mapping[str, Any]

_MAX_LITERALS = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


def connect(**settings: str) -> Connection:
    """A database in memory that fetches no extension and sees no Python variable."""
    if "temp_directory" not in settings:  # `gettempdir` writes a file, which a sandbox cannot
        # Made only if a query outgrows memory. DuckDB's default is in the user's own folder.
        settings["temp_directory"] = f"{tempfile.gettempdir()}/tracker-{secrets.token_hex(8)}"
    always = {"autoinstall_known_extensions": "false", "python_enable_replacements": "false"}
    connection = duckdb.connect(config={**always, **settings})
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def attach(connection: Connection, path: Path, options: str = "READ_ONLY") -> None:
    # Attached and not opened: DuckDB would answer a second open of a path from the first one's
    # file, although another has been renamed into its place.
    connection.execute(f"ATTACH {literal(path)} AS tracker ({options}); USE tracker")


def cursor_of(connection: Connection) -> Connection:
    """A further connection to what is attached. It inherits neither of these settings."""
    cursor = connection.cursor()
    cursor.execute("USE tracker; SET enable_progress_bar = false")
    return cursor


def fetch_rows(connection: Connection, sql: str, parameters: Parameters = ()) -> list[Row]:
    result = connection.execute(sql, parameters or None)
    names = [column[0] for column in result.description]
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def literal(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def escaped(text: str) -> str:
    """A user's text as SQL. A literal cannot hold every character."""
    return f"decode(unhex('{utf8(text).hex()}'))"


def literals(texts: Iterable[str | Path]) -> str:
    """A list. DuckDB parses each of many literals slowly, and one long text fast."""
    return f"""from_json({literal(json.dumps(list(map(str, texts))))}, '["VARCHAR"]')"""


def among(column: str, texts: Sequence[str]) -> str:
    """SQL for whether the column holds one of these."""
    if len(texts) > _MAX_LITERALS:
        return f"{column} IN (SELECT unnest({literals(texts)}))"
    return f"{column} IN ({', '.join(map(literal, texts))})" if texts else "false"


def numbers(values: Iterable[int]) -> str:
    """What follows IN, which cannot be empty."""
    return f"({', '.join(f'{value:d}' for value in values) or 'NULL'})"


def utf8(text: str) -> bytes:
    """DuckDB takes only valid Unicode, so a lone surrogate becomes the replacement character."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text).encode()
