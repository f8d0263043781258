"""The list of runs: its columns and its order."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tracker.render.figures.markup import flattened, value_text
from tracker.store import RunRow

_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}  # as JSON holds them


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


def usual_columns(runs: Sequence[RunRow]) -> list[str]:
    """The first settings in which these runs differ, and their first results."""
    results = [column for column in extra_columns(runs) if column.startswith("summary.")]
    return varying(runs, "config.")[:3] + results[:2]


def varying(runs: Sequence[RunRow], prefix: str) -> list[str]:
    """The columns in which these runs differ."""
    seen: dict[str, set[str]] = {}
    for run in runs:
        for key, value in values(run).items():
            if key.startswith(prefix):
                seen.setdefault(key, set()).add(value_text(value))
    return [key for key, texts in seen.items() if len(texts) > 1]


def ordered(runs: Sequence[RunRow], sort: str) -> list[RunRow]:
    """By a column, descending after a `-`. Either way numbers come first, then texts, then NaN."""
    column, descending = sort.removeprefix("-"), sort.startswith("-")
    numbers: list[tuple[Any, RunRow]] = []
    texts, unknown = numbers.copy(), []
    for run in runs:
        value = values(run).get(column)
        if isinstance(value, str) and "." in column:
            value = _NOT_FINITE.get(value, value)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            unknown.append(run)
        elif isinstance(value, int | float):
            numbers.append((value, run))
        else:
            texts.append((value_text(value).casefold(), run))
    for pairs in (numbers, texts):
        pairs.sort(key=lambda pair: pair[0], reverse=descending)
    return [run for _, run in numbers + texts] + unknown
