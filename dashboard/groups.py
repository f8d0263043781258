"""Runs that have the same values in some columns, and a column's mean over them."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracker.dashboard import search
from tracker.runners.probe.flatten import flatten
from tracker.store import RunRow

_MISSING = object()
_OWN_COLUMNS = ("group", "project", "name")


@dataclass(frozen=True)
class Mean:
    mean: float  # NaN if no run has a finite value
    std: float | None  # of a sample, so it needs two runs
    runs: int  # with a finite value
    not_finite: int


@dataclass(frozen=True)
class Group:
    name: str  # such as `lr=0.1, depth=4`
    runs: list[RunRow]  # newest first

    def mean(self, column: str) -> Mean | None:
        """None if no run has a number there."""
        held = [search.as_number(search.value(run, column)) for run in self.runs]
        numbers = np.array([_float(one) for one in held if isinstance(one, int | float)])
        finite = numbers[np.isfinite(numbers)]
        if not len(numbers):
            return None
        mean = float(finite.mean()) if len(finite) else math.nan
        # Measured from the first, so that equal values have no spread from rounding.
        std = float((finite - finite[0]).std(ddof=1)) if len(finite) > 1 else None
        return Mean(mean, std, len(finite), len(numbers) - len(finite))

    def distinct(self, column: str) -> list[Any]:
        held = [search.value(run, column) for run in self.runs]
        return list({_exact(one): one for one in held}.values())

    def value(self, column: str) -> Any:
        """What the group is sorted by."""
        if column in ("name", "started"):
            return self.name if column == "name" else self.runs[0].started_at
        if (mean := self.mean(column)) is not None:
            return mean.mean
        return self.distinct(column)[0]


def columns(runs: Sequence[RunRow]) -> dict[str, str]:
    """Those to group by, with their labels. The settings in which runs differ come first."""
    settings = dict.fromkeys(key for run in runs for key, _ in flatten(run.config, "config."))
    names = [*search.varying(runs), *_OWN_COLUMNS, *settings]
    return {name: _label(name) for name in names}


def grouped(runs: Sequence[RunRow], by: Sequence[str]) -> list[Group]:
    """In the order of their values. Runs that lack a key are a group of their own."""
    found: dict[str, list[RunRow]] = defaultdict(list)
    for run in runs:
        found[", ".join(_setting(run, column) for column in by)].append(run)
    groups = [Group(name, members) for name, members in found.items()]
    for column in reversed(by):
        groups = search.ordered(groups, column, lambda one, c: search.value(one.runs[0], c))
    return groups


def _label(column: str) -> str:
    short = column.removeprefix("config.")
    return column if short in _OWN_COLUMNS else short


def _setting(run: RunRow, column: str) -> str:
    held = search.value(run, column, _MISSING)
    if held is _MISSING or (held is None and column in _OWN_COLUMNS):
        return f"{_label(column)} not set"
    return f"{_label(column)}={_exact(held)}"


def _exact(held: Any) -> str:
    """Equal only for equal values: 1 and 1.0 are one, and the text "1" is another."""
    if isinstance(held, float) and held.is_integer() and abs(held) < 1e16:
        held = int(held)
    if isinstance(held, str) and held and ", " not in held and not _reads_as_json(held):
        return held
    return json.dumps(held, ensure_ascii=False, default=str)


def _reads_as_json(text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


def _float(number: float) -> float:
    """An integer may be too large for one."""
    try:
        return float(number)
    except OverflowError:
        return math.inf
