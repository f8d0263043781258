"""Opens DuckDB the same way everywhere, and spells values for it."""

import re
from collections.abc import Iterable
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection

_SURROGATE = re.compile("[\ud800-\udfff]")


def connect(**settings: str) -> Connection:
    """A database in memory that fetches no extension and sees no Python variable."""
    always = {"autoinstall_known_extensions": "false", "python_enable_replacements": "false"}
    connection = duckdb.connect(config={**always, **settings})
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def attach(connection: Connection, path: Path, options: str = "READ_ONLY") -> None:
    # Attached and not opened: DuckDB would answer a second open of a path from the first one's
    # file, although another has been renamed into its place.
    connection.execute(f"ATTACH {literal(path)} AS tracker ({options}); USE tracker")


def literal(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def literals(texts: Iterable[str | Path]) -> str:
    return f"[{', '.join(map(literal, texts))}]"


def utf8(text: str) -> bytes:
    """DuckDB takes only valid Unicode, so a lone surrogate becomes the replacement character."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text).encode()
