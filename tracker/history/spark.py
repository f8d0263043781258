"""The views over published files, answered by a Spark cluster."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from itertools import islice
from typing import Any

from tracker.errors import TrackerError, UsageError
from tracker.history.spark_session import failure_reason, session
from tracker.store import QueryResult, View, views
from tracker.store.connection import utf8
from tracker.store.user_query import BATCH_ROWS, READ_ONLY

WARN_AFTER_SECONDS = 30.0

_TYPES = {
    "VARCHAR": "string",
    "JSON": "string",
    "INTEGER": "integer",
    "BIGINT": "long",
    "DOUBLE": "double",
    "BOOLEAN": "boolean",
    "TIMESTAMP": "timestamp_ntz",
}
# Spark has no type for JSON. A column's metadata follows it into an answer, under any name.
_DECLARED = "tracker.type"
_NO_CODE = r"(?:\s|--[^\n]*+|/\*.*?\*/)*+"
_ABOUT_VIEWS = re.compile(rf"{_NO_CODE}(show|desc|describe|explain)\b", re.IGNORECASE | re.DOTALL)
_LAST_SEMICOLON = re.compile(r";(?:[\s;]|--[^\n']*+)*+\Z")


@contextlib.contextmanager
def spark_views(
    master: str, files: Mapping[str, Sequence[str]], warn: Callable[[str], None]
) -> Iterator["SparkViews"]:
    with session(master) as spark:
        timer = threading.Timer(WARN_AFTER_SECONDS, _warn_if_waiting, [spark, warn])
        timer.start()
        try:
            yield SparkViews(spark, files)
        finally:
            timer.cancel()


def _warn_if_waiting(spark: Any, warn: Callable[[str], None]) -> None:
    """A busy cluster may keep a query waiting for as long as it likes, so this is no error."""
    context = spark.sparkContext
    with contextlib.suppress(Exception):  # the session may be ending
        executors = context._jsc.sc().statusTracker().getExecutorInfos()  # the driver counts
        if len(executors) < 2 and not context.master.startswith("local"):
            warn(f"waiting for {context.master} to offer a worker with free cores and memory.")


class SparkViews:
    def __init__(self, spark: Any, files: Mapping[str, Sequence[str]]) -> None:
        self._spark = spark
        self._files = files

    def ask(self, sql: str, *, limit: int) -> QueryResult:
        with _explain_errors():
            frame = self._frame(sql)
            rows = frame.limit(limit + 1).collect()
            return _result(frame.schema, rows[:limit], len(rows) > limit)

    def stream(self, sql: str, consume: Callable[[Iterator[QueryResult]], None]) -> None:
        consume(self._batches(sql))

    def _batches(self, sql: str) -> Iterator[QueryResult]:
        with _explain_errors():
            frame = self._frame(sql)
            rows = frame.toLocalIterator()
            yield _result(frame.schema, islice(rows, BATCH_ROWS))
            while more := list(islice(rows, BATCH_ROWS)):
                yield _result(frame.schema, more)

    def _frame(self, sql: str) -> Any:
        sql = _LAST_SEMICOLON.sub("", utf8(sql).decode().removeprefix("\ufeff"))
        if re.fullmatch(_NO_CODE, sql, re.DOTALL):
            raise UsageError("the query is empty.")
        self._check_only_reads(sql)
        for view in views.needed_by(sql):
            paths = [_hadoop_path(path) for path in self._files.get(view.name, ())]
            frame = self._spark.read.schema(_schema(view)).parquet(*paths)
            frame.createOrReplaceTempView(view.name)
        return self._spark.sql(sql)

    def _check_only_reads(self, sql: str) -> None:
        """Spark would write the history's files. Its grammar puts only queries in brackets."""
        from pyspark.errors import ParseException

        parser = self._spark._jsparkSession.sessionState().sqlParser()
        parser.parsePlan(sql)
        if not _ABOUT_VIEWS.match(sql):
            try:
                parser.parsePlan(f"(\n{sql}\n)")
            except ParseException:
                raise UsageError(READ_ONLY) from None


def _hadoop_path(path: str) -> str:
    """With its scheme, or a cluster would look in HDFS; and escaped, since it is read as a glob."""
    path = f"file://{path}" if path.startswith("/") else re.sub("^s3:", "s3a:", path)
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", path)


def _schema(view: View) -> Any:
    """Given and not inferred: files of other versions of tracker may have other columns."""
    from pyspark.sql.types import StructType

    fields = [
        {
            "name": column.name,
            "type": _type(column.type),
            "nullable": True,
            "metadata": {"comment": column.description, _DECLARED: column.type},
        }
        for column in view.columns
    ]
    return StructType.fromJson({"fields": fields})


def _type(declared: str) -> Any:
    if declared.endswith("[]"):
        return {"type": "array", "elementType": _type(declared[:-2]), "containsNull": True}
    return _TYPES[declared]


def _result(schema: Any, rows: Iterable[Any], truncated: bool = False) -> QueryResult:
    fields = schema.fields
    return QueryResult(
        [field.name for field in fields],
        [tuple(map(_value, row, (field.dataType for field in fields))) for row in rows],
        truncated,
        tuple(field.metadata.get(_DECLARED, "") for field in fields),
    )


def _value(value: Any, kind: Any) -> Any:
    """As DuckDB would give it."""
    match None if value is None else kind.typeName():
        case "array":
            return [_value(item, kind.elementType) for item in value]
        case "map":
            return {key: _value(item, kind.valueType) for key, item in value.items()}
        case "struct":
            return {f.name: _value(v, f.dataType) for f, v in zip(kind.fields, value, strict=True)}
        case "timestamp":  # pyspark gives this machine's time, and does not say so
            return value.astimezone(UTC)
        case "binary":
            return bytes(value)
        case "variant":
            return value.toPython()
    return value


@contextlib.contextmanager
def _explain_errors() -> Iterator[None]:
    from py4j.protocol import Py4JError, Py4JJavaError
    from pyspark.errors import PySparkException

    logging.disable()  # pyspark prints each error as JSON, with its Java stack
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        raise _failure(str(error)) from None
    except (Py4JError, ConnectionError, EOFError) as error:
        raise TrackerError("the Spark driver ended before it had answered.") from error
    finally:
        logging.disable(logging.NOTSET)


def _failure(text: str) -> TrackerError:
    if re.search("S3AFileSystem not found|No FileSystem for scheme", text):
        return TrackerError(
            "this Spark has no connector for the history's storage. For S3, give the driver and "
            "the workers hadoop-aws."
        )
    if found := re.search(r"\[(?:PATH_NOT_FOUND|FAILED_READ_FILE[.\w]*)\] (.*?)\.? SQLSTATE", text):
        return TrackerError(
            f"Spark cannot read the history, which each worker must see at one path: {found[1]}."
        )
    if coded := re.search(r"\[[A-Z][A-Z_.0-9]+\] (.*?)(?: SQLSTATE|\n|$)", text):
        return UsageError(f"the query failed: {coded[1]}")
    return TrackerError(f"the query failed on Spark: {failure_reason(text)}.")
