"""The columns of the list of runs, how they sort, and searches such as `vit lr<0.01`."""

import contextlib
import difflib
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, TypeVar

from tracker.render.figures.markup import time_text, value_text
from tracker.runners.probe.flatten import flatten
from tracker.store import RunRow

Row = TypeVar("Row")  # a run, or a group of runs

_WORD = re.compile(r'(?:"[^"]*"|\S)+')
_SPACED_SIGN = re.compile(r'("[^"]*")|\s*([<>=!]+)\s*')
_COMPARISON = re.compile(r"([^<>=!]+)([<>=!]+)(.+)")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
    "==": operator.eq,
}
_RESULTS_LOOKED_AT = 100  # of each run, to choose the usual columns
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}  # as JSON holds them


def values(run: RunRow) -> dict[str, Any]:
    """Every column of a run, by the name that a search or a sort uses."""
    return _own(run) | dict(flatten(run.config, "config.")) | dict(flatten(run.summary, "summary."))


def value(run: RunRow, column: str, missing: Any = None) -> Any:
    """One of `values`, without a look at the thousands of others that a summary may have."""
    part, dot, key = column.partition(".")
    if not dot:
        return _own(run).get(column, missing)
    held = {"config": run.config, "summary": run.summary}.get(part, {})
    starts = [key[:end] for end, letter in enumerate(f"{key}.") if letter == "."]
    found = dict(flatten({start: held[start] for start in starts if start in held}))
    return found.get(key, missing)


def as_number(held: Any) -> Any:
    """NaN and the infinities, which JSON holds as text, as floats. Anything else as it is."""
    return _NOT_FINITE.get(held, held) if isinstance(held, str) else held


def _own(run: RunRow) -> dict[str, Any]:
    return {
        "name": run.name,
        "status": str(run.status),
        "health": run.errors * 1_000_000 + run.warnings,
        "steps": run.steps,
        "loss": run.final_loss,
        "ranks": run.world_size,
        "started": run.started_at,
        "project": run.project,
        "group": run.group,
    }


def extra_columns(runs: Sequence[RunRow]) -> list[str]:
    """Config and summary keys, those that most runs have first."""
    keys = Counter(
        key for run in runs for key, _ in flatten({"config": run.config, "summary": run.summary})
    )
    return [key for key, _ in keys.most_common() if "." in key]


def usual_columns(runs: Sequence[RunRow]) -> list[str]:
    """The first settings in which these runs differ, and their first results."""
    first = (islice(flatten(run.summary, "summary."), _RESULTS_LOOKED_AT) for run in runs)
    results = Counter(key for own in first for key, _ in own)
    return varying(runs)[:3] + [key for key, _ in results.most_common(2)]


def varying(runs: Sequence[RunRow]) -> list[str]:
    """The config columns in which these runs differ."""
    seen: dict[str, set[str]] = {}
    for run in runs:
        for key, held in flatten(run.config, "config."):
            seen.setdefault(key, set()).add(repr(held))
    return [key for key, texts in seen.items() if len(texts) > 1]


def ordered(
    rows: Sequence[Row], sort: str, value_of: Callable[[Any, str], Any] = value
) -> list[Row]:
    """By a column, descending after a `-`. Either way numbers come first, then texts, then NaN."""
    column, descending = sort.removeprefix("-"), sort.startswith("-")
    numbers: list[tuple[Any, Row]] = []
    texts, unknown = numbers.copy(), []
    for row in rows:
        held = as_number(value_of(row, column)) if "." in column else value_of(row, column)
        if held is None or (isinstance(held, float) and math.isnan(held)):
            unknown.append(row)
        elif isinstance(held, int | float):
            numbers.append((held, row))
        else:
            texts.append((value_text(held).casefold(), row))
    for pairs in (numbers, texts):
        pairs.sort(key=lambda pair: pair[0], reverse=descending)
    return [row for _, row in numbers + texts] + unknown


def matches(run: RunRow, search: str) -> bool:
    """Each word must occur in the run's texts, or be a comparison that holds."""
    if not search:
        return True
    columns = values(run)
    texts = [run.id, run.notes, run.layout, *run.tags]
    texts += [value for value in columns.values() if isinstance(value, str)]
    haystack = "\n".join(filter(None, texts)).casefold()

    def is_met(word: str) -> bool:
        if not (found := _COMPARISON.fullmatch(word)):
            return word in haystack
        key, sign, wanted = found.groups()
        # A name may spell a setting out, and then `seed=1` is not the start of `seed=10`.
        if re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_]|\.\d)", haystack):
            return True
        own = [columns[name] for name in _columns_named(key, columns) if columns[name] is not None]
        if not own or sign not in _OPERATORS:
            return False
        return (all if sign == "!=" else any)(_holds(value, sign, wanted) for value in own)

    return all(map(is_met, _words(search)))


def hints(runs: Sequence[RunRow], search: str) -> list[str]:
    """Warnings about comparisons that may not do what the user expects."""
    comparisons = list(filter(None, map(_COMPARISON.fullmatch, _words(search))))
    columns = dict.fromkeys(name for run in runs for name in values(run)) if comparisons else {}
    notes = []
    for found in comparisons:
        key, sign, _ = found.groups()
        named = _columns_named(key, columns)
        if sign not in _OPERATORS:
            notes.append(f"`{sign}` is not a comparison; use one of `= != < <= > >=`.")
        elif len(named) > 1:
            names = ", ".join(f"`{name}`" for name in named)
            notes.append(f"`{key}` is tried as each of {names}.")
        elif not named and not any(matches(run, f'"{found[0]}"') for run in runs):
            near = difflib.get_close_matches(key, [name.rpartition(".")[2] for name in columns], 1)
            guess = f" Did you mean `{near[0]}`?" if near else ""
            notes.append(f"No run has a column or key `{key}`.{guess}")
    return notes


def _words(search: str) -> list[str]:
    tight = _SPACED_SIGN.sub(lambda found: found[1] or found[2], search.casefold())
    return [word.replace('"', "") for word in _WORD.findall(tight)]


def _columns_named(key: str, columns: Iterable[str]) -> list[str]:
    """The columns of that name; failing those, the nested ones that end in it."""
    whole = (key, f"config.{key}", f"summary.{key}")
    exact = [name for name in columns if name.casefold() in whole]
    return exact or [name for name in columns if name.casefold().endswith(f".{key}")]


def _holds(value: Any, sign: str, wanted: str) -> bool:
    compare = _OPERATORS[sign]
    if isinstance(value, datetime):
        return compare(time_text(value)[: len(wanted)], wanted)
    numbers = _number(value), _number(wanted)
    if None not in numbers and wanted != "nan":
        return compare(*numbers)
    if numbers.count(None) == 1 and sign not in ("=", "==", "!="):
        return False  # "auto" is neither more nor less than a number
    return compare(value_text(value).casefold(), wanted)


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(_THOUSANDS.sub("", value) if isinstance(value, str) else value)
    return None
