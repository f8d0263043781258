"""Starts a Spark driver for one command, and says in a sentence why when it cannot."""

import contextlib
import ipaddress
import os
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tracker.errors import TrackerError, UsageError

LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 10
_MASTER = re.compile(r"spark://.+|k8s://.+|yarn|local(\[.+\])?")
_SETTINGS = {
    "spark.app.name": "tracker sql",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.session.timeZone": "UTC",
    # Or "group", which names a column in DuckDB, would silently be a string.
    "spark.sql.ansi.enabled": "true",
    "spark.sql.ansi.doubleQuotedIdentifiers": "true",
    "spark.sql.variable.substitute": "false",  # ${...} in a string is text
    # A file that cannot be read must fail the query, and not leave half a run.
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
}


def check_installed() -> None:
    if find_spec("pyspark") is None:
        raise UsageError("Spark is not installed. Install tracker's `spark` extra.")
    if home := os.environ.get("JAVA_HOME"):
        if not shutil.which(Path(home, "bin", "java")):
            raise UsageError(f"Spark needs Java 17 or later, and JAVA_HOME ({home}) holds no Java.")
    elif not shutil.which("java"):
        raise UsageError("Spark needs Java 17 or later. Install it, or set JAVA_HOME.")


@contextlib.contextmanager
def session(master: str) -> Iterator[Any]:
    """A SparkSession. All that tracker does not set comes from Spark's own configuration."""
    if not _MASTER.fullmatch(master):
        raise UsageError(f"{master!r} is not a Spark master. Give one such as spark://host:7077.")
    is_local = _reach(master) if master.startswith("spark:") else master.startswith("local")
    check_installed()
    from pyspark.sql import SparkSession

    with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
        settings = _SETTINGS | {"spark.sql.warehouse.dir": scratch}
        if is_local:
            settings |= {"spark.driver.host": LOOPBACK, "spark.driver.bindAddress": LOOPBACK}
            os.environ.setdefault("SPARK_LOCAL_IP", LOOPBACK)
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # by which Spark finds itself
        log = Path(scratch, "driver.log")
        try:
            with _output_to(log):
                spark = SparkSession.builder.master(master).config(map=settings).getOrCreate()
        except Exception as error:  # Python's, py4j's or Spark's, by how far it got
            reason = failure_reason(f"{log.read_text(errors='replace')}\n{error}")
            raise TrackerError(f"Spark did not start on {master}: {reason}.") from error
        try:
            yield spark
        finally:
            with contextlib.suppress(Exception):  # the driver may have died
                spark.stop()


def _reach(master: str) -> bool:
    """Whether the master is on loopback. Spark itself would try for a minute, and then fail."""
    reason = ""
    for address in master.removeprefix("spark://").split(","):
        try:
            parts = urlsplit(f"//{address}")
            host, port = parts.hostname, parts.port
        except ValueError:
            host = port = None
        if not host or not port:
            raise UsageError(f"{master} needs a host and a port, as in spark://host:7077.")
        try:
            with socket.create_connection((host, port), _CONNECT_TIMEOUT_S) as connection:
                return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
        except (OSError, UnicodeError) as error:
            reason = str(getattr(error, "strerror", None) or error)
    raise TrackerError(f"the Spark master at {master} does not answer: {reason}.")


@contextlib.contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """The JVM keeps the streams that it starts with, and ours are for the answer."""
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with log.open("wb") as file:
            for descriptor in kept:
                os.dup2(file.fileno(), descriptor)
        yield
    finally:
        for descriptor, copy in kept.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def failure_reason(output: str) -> str:
    if "UnsupportedClassVersionError" in output:
        return "this Java is too old for it"
    if "masters are unresponsive" in output:
        return "no master answered. Check the port, and that pyspark has the cluster's version"
    found = re.search(r"(?:Exception|Error): +(\S.*)", output)
    return (found[1] if found else output.strip().partition("\n")[0]).rstrip(". ")
