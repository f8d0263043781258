"""W&B's filters, which are MongoDB's, and its orders."""

import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime
from typing import Any

from tracker.reading.errors import ApiError
from tracker.reading.run import Run
from tracker.reading.summary import MISSING, lookup

Test = Callable[[Any], bool]
Field = Callable[[Run], Any]

_ATTRIBUTES = {
    "name": "id",  # in W&B's filters, and only there
    "display_name": "name",
    "created_at": "row.started_at",
    "heartbeat_at": "last_heard",
    "updated_at": "last_heard",
    "archived": "row.archived",
} | {
    name: name
    for name in (
        *("id", "project", "group", "job_type", "state", "status", "tags", "notes", "host"),
        *("duration", "steps", "final_loss", "errors", "warnings"),
    )
}
_DATES = ("created_at", "heartbeat_at", "updated_at")
_SECTIONS = {"config": "config", "summary_metrics": "summary", "summary": "summary"}
_JOINS: dict[str, Callable[[Iterable[bool]], bool]] = {
    "$and": all,
    "$or": any,
    "$nor": lambda results: not any(results),
}
_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_OPERATORS = ("$eq", "$ne", *_ORDERINGS, "$in", "$nin", "$all", "$exists", "$regex", "$not")


def predicate(filters: Mapping[str, Any]) -> Callable[[Run], bool]:
    """Checks the whole filter at once, so that a mistake shows whatever runs there are."""
    if not isinstance(filters, Mapping):
        raise ApiError(f"a filter is a dict, not {filters!r}.")
    clauses = [_clause(str(name), wanted) for name, wanted in filters.items()]
    return lambda run: all(clause(run) for clause in clauses)


def mentions(filters: Mapping[str, Any], field: str) -> bool:
    parts = (part for join in _JOINS for part in filters.get(join, ()))
    return field in filters or any(mentions(part, field) for part in parts)


def sorter(order: str) -> Callable[[Iterable[Run]], list[Run]]:
    """Runs without the value, or with NaN, come last either way: the first is the best."""
    field = _field(order.lstrip("+-"))

    def ordered(runs: Iterable[Run]) -> list[Run]:
        known, unknown = [], []
        for run in runs:
            if (kind := _kind(value := field(run))) and value == value:
                known.append((kind, value, run))
            else:
                unknown.append(run)
        known.sort(key=operator.itemgetter(0, 1), reverse=order.startswith("-"))
        known.sort(key=operator.itemgetter(0))  # numbers before texts, either way
        return [run for *_, run in known] + unknown

    return ordered


def _clause(name: str, wanted: Any) -> Callable[[Run], bool]:
    if name in _JOINS:
        parts = [predicate(part) for part in _list(name, wanted)]
        return lambda run: _JOINS[name](part(run) for part in parts)
    if name.startswith("$"):
        raise ApiError(f"filters cannot be joined by {name}; use {', '.join(_JOINS)}.")
    field, test = _field(name), _test(wanted, is_date=_snake_case(name) in _DATES)
    return lambda run: test(field(run))


def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def _field(name: str) -> Field:
    first, _, path = name.partition(".")
    if path and (section := _SECTIONS.get(_snake_case(first))):

        def within(run: Run) -> Any:
            found = lookup(values := getattr(run, section), path)
            # W&B keeps each setting under `value`, and its orders say so.
            if found is MISSING and section == "config" and ".value" in path:
                return lookup(values, re.sub(r"\.value(?=\.|$)", "", path, count=1))
            return found

        return within
    if _snake_case(name) not in _ATTRIBUTES:
        raise ApiError(
            f"runs have no field {name!r}; they have config.KEY, summary_metrics.KEY, "
            f"{', '.join(_ATTRIBUTES)}."
        )
    return operator.attrgetter(_ATTRIBUTES[_snake_case(name)])


def _test(wanted: Any, is_date: bool) -> Test:
    if not (isinstance(wanted, Mapping) and any(str(key).startswith("$") for key in wanted)):
        wanted = {"$eq": wanted}
    tests = [_operator(name, operand, is_date) for name, operand in wanted.items()]
    return lambda value: all(test(value) for test in tests)


def _operator(name: str, operand: Any, is_date: bool) -> Test:
    match name:
        case "$eq":
            wanted = _date(operand) if is_date else operand
            return _on_any_item(lambda value: _equal(value, wanted))
        case "$ne" | "$nin" | "$not":
            opposite = {"$ne": {"$eq": operand}, "$nin": {"$in": operand}, "$not": operand}[name]
            test = _test(opposite, is_date)
            return lambda value: not test(value)
        case "$in" | "$all":
            tests = [_operator("$eq", item, is_date) for item in _list(name, operand)]
            join = any if name == "$in" else all
            return lambda value: join(test(value) for test in tests)
        case "$exists":
            return lambda value: (value is not MISSING and value is not None) == bool(operand)
        case "$regex":
            try:
                search = re.compile(operand).search
            except (re.error, TypeError) as error:
                raise ApiError(f"{operand!r} is no regular expression: {error}.") from None
            return _on_any_item(lambda value: isinstance(value, str) and bool(search(value)))
        case _ if name in _ORDERINGS:
            bound = _date(operand) if is_date else operand
            if not (kind := _kind(bound)):
                raise ApiError(f"{name} takes a number, a text or a date, not {operand!r}.")
            compare = _ORDERINGS[name]
            return _on_any_item(lambda value: _kind(value) == kind and compare(value, bound))
    raise ApiError(f"a filter has no operator {name}; it has {', '.join(_OPERATORS)}.")


def _on_any_item(test: Test) -> Test:
    """A list, such as the tags, passes if it does itself or one of its items does."""
    return lambda value: test(value) or (isinstance(value, list) and any(map(test, value)))


def _equal(value: Any, wanted: Any) -> bool:
    if wanted is None:
        return value is None or value is MISSING
    if isinstance(wanted, float) and math.isnan(wanted):
        return isinstance(value, float) and math.isnan(value)
    wanted = list(wanted) if isinstance(wanted, tuple) else wanted
    return _kind(value) == _kind(wanted) and bool(value == wanted)


def _kind(value: Any) -> int:
    """Only values of one kind compare, and True is not 1. 0 is for what has no order."""
    kinds = (bool, numbers.Real, str, datetime)
    return next((index for index, kind in enumerate(kinds, 1) if isinstance(value, kind)), 0)


def _list(name: str, operand: Any) -> list[Any]:
    if isinstance(operand, str | Mapping) or not isinstance(operand, Iterable):
        raise ApiError(f"{name} takes a list, not {operand!r}.")
    return list(operand)


def _date(given: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(given.isoformat() if isinstance(given, date) else given)
    except (TypeError, ValueError):
        raise ApiError(f"{given!r} is no date, such as '2024-03-25T12:00:00Z'.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
