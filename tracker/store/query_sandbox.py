"""Answers a query from someone who may read the store and nothing else.

DuckDB's own settings keep the query from other files, extensions and the network. They do not
bound every function's memory or time, and the files that it may read it may also write. So the
query runs in a process of its own, which can write no byte and is killed at a limit.
"""

import contextlib
import pickle
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import psutil

from tracker.errors import UsageError
from tracker.store import user_query
from tracker.store.connection import Connection, attach, connect, literal
from tracker.store.files import StoreFiles
from tracker.store.query_text import words
from tracker.store.user_query import QueryResult

SECONDS = 30.0
MEMORY_BYTES = 2 << 30
ANSWER_BYTES = 128 << 20

# Other table functions run text as SQL, write logs or change settings, and DuckDB adds more.
_ALLOWED_FUNCTIONS = re.compile(
    r"(duckdb|parquet|pragma|read)_\w+|json_(each|tree)|histogram(_values)?|generate_series|glob"
    r"|range|repeat(_row)?|sniff_csv|summary|unnest|query_table|pg_timezone_names"
)
_CALLED = re.compile(r'(\w+)["`\s]*\(')
_CHILD = (
    "import sys; sys.path[:] = sys.argv[1:]; from tracker.store.query_sandbox import serve; serve()"
)


def fetch(files: StoreFiles, query: str, limit: int) -> QueryResult:
    request = pickle.dumps((files, query, limit, SECONDS, MEMORY_BYTES))
    command = [sys.executable, "-c", _CHILD, str(Path(__file__).parents[2]), *sys.path]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        try:
            reply = _watch(child, request)
        finally:
            child.kill()
    if child.returncode:
        raise UsageError("the query was stopped: it went beyond what this page allows.")
    outcome: QueryResult | Exception = pickle.loads(reply)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _watch(child: "subprocess.Popen[bytes]", request: bytes) -> bytes:
    deadline, process = time.monotonic() + SECONDS, psutil.Process(child.pid)
    assert child.stdin
    child.stdin.write(request)
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=0.05)[0]
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.memory_info().rss > MEMORY_BYTES:
                raise UsageError(f"the query was stopped: it needs over {MEMORY_BYTES >> 20} MiB.")
    raise UsageError(f"the query was stopped after {SECONDS:g} s.")


def serve() -> None:
    files, query, limit, seconds, memory = pickle.load(sys.stdin.buffer)
    signal.alarm(int(seconds) + 5)  # in case the watcher has gone
    for kind in (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE):
        resource.setrlimit(kind, (0, 0))
    try:
        reply = pickle.dumps(_confined(files, query, limit, memory))
    except (UsageError, duckdb.Error) as error:
        reply = pickle.dumps(error)
    if len(reply) > ANSWER_BYTES:
        message = f"the result is over {ANSWER_BYTES >> 20} MiB; ask for less."
        reply = pickle.dumps(UsageError(message))
    sys.stdout.buffer.write(reply)


def _confined(files: StoreFiles, query: str, limit: int, memory: int) -> QueryResult:
    connection = connect(
        threads="2",
        memory_limit=f"{memory * 3 // 4}B",
        temp_directory="",
        autoload_known_extensions="false",
        allow_persistent_secrets="false",
    )
    _check_calls(connection, query)
    attach(connection, files.state)
    connection.execute(
        f"SET allowed_directories = [{literal(files.segments)}]; "
        "SET enable_external_access = false; SET lock_configuration = true"
    )
    return user_query.fetch(connection, query, limit)


def _check_calls(connection: Connection, query: str) -> None:
    called = set(_CALLED.findall(words(query)))
    for (name,) in connection.execute(
        "SELECT DISTINCT function_name FROM duckdb_functions() WHERE function_type LIKE 'table%'"
    ).fetchall():
        if name in called and not _ALLOWED_FUNCTIONS.fullmatch(name):
            raise UsageError(f"{name}() is not allowed here; `tracker sql` runs it.")
