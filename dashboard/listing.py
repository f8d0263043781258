"""The list of runs: its columns, its search and its order."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tracker.figures.markup import flattened, value_text
from tracker.store import RunRow

_COMPARISON = re.compile(r"([^<>=!]+)(<=|>=|!=|<|>|=)(.+)")
_SPACED_SIGN = re.compile(r"\s*([<>=!]+)\s*")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}


def values(run: RunRow) -> dict[str, Any]:
    """Every column of a run, by the name that a search or a sort uses."""
    own = {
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
    return own | flattened(run.config, "config.") | flattened(run.summary, "summary.")


def extra_columns(runs: Sequence[RunRow]) -> list[str]:
    """Config and summary keys, those that most runs have first."""
    keys = Counter(key for run in runs for key in values(run) if "." in key)
    return [key for key, _ in keys.most_common()]


def varying(runs: Sequence[RunRow], prefix: str) -> list[str]:
    """The columns in which these runs differ."""
    seen: dict[str, set[str]] = {}
    for run in runs:
        for key, value in values(run).items():
            if key.startswith(prefix):
                seen.setdefault(key, set()).add(value_text(value))
    return [key for key, texts in seen.items() if len(texts) > 1]


def matches(run: RunRow, search: str) -> bool:
    """Each word must occur in the run's texts, or be a comparison such as `lr<0.01` that holds."""
    columns = values(run)
    texts = [
        run.id,
        run.notes,
        run.layout,
        *run.tags,
        *(v for v in columns.values() if isinstance(v, str)),
    ]
    haystack = "\n".join(filter(None, texts)).casefold()
    words = _SPACED_SIGN.sub(r"\1", search).split()
    return all(word.casefold() in haystack or _holds(word, columns) for word in words)


def _holds(word: str, columns: dict[str, Any]) -> bool:
    if not (found := _COMPARISON.fullmatch(word)):
        return False
    key, sign, wanted = found.groups()
    candidates = (columns.get(prefix + key) for prefix in ("", "config.", "summary."))
    value = next((candidate for candidate in candidates if candidate is not None), None)
    if value is None:
        return False
    try:
        return _OPERATORS[sign](float(value), float(wanted))
    except (TypeError, ValueError):
        return _OPERATORS[sign](value_text(value).casefold(), wanted.casefold())


def ordered(runs: Sequence[RunRow], sort: str) -> list[RunRow]:
    """By a column, descending after a `-`. Runs without a value come last either way."""
    column = sort.removeprefix("-")
    known, unknown = [], []
    for run in runs:
        value = values(run).get(column)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            unknown.append(run)
        elif isinstance(value, int | float):
            known.append(((0, value, ""), run))
        else:
            known.append(((1, 0, value_text(value).casefold()), run))
    known.sort(key=lambda pair: pair[0], reverse=sort.startswith("-"))
    return [run for _, run in known] + unknown
