"""Norms of groups of parameters over steps, reduced to a size that can be drawn.

It sums what the view `parameter_norms` sums, but as arrays: a long run has too many rows there.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracker.analysis.assessment import Assessment, Whole
from tracker.runners.probe.norm_codes import ABSENT, HIGHEST, NON_FINITE, ONE, PER_DOUBLING, ZERO
from tracker.store.connection import literal, numbers
from tracker.store.series import Scope
from tracker.store.store import Store

COLUMNS = 300
PAST = 50  # columns that are read before a window, to compare its first ones with
_VALUES_AT_ONCE = 4 << 20

Key = tuple[str, int | None, str]  # a parameter's model, stage and name
Array = NDArray[Any]

# In the arrays here, NaN is a norm that was not measured, and infinity one that was not finite.
_SQUARES = np.exp2(2 * (np.arange(HIGHEST + 1) - ONE) / PER_DOUBLING)
_SQUARES[[ABSENT, ZERO, NON_FINITE]] = np.nan, 0, np.inf


class Measure(StrEnum):
    GRADIENT = "grad_norm"
    RATIO = "update_ratio"
    WEIGHT = "weight_norm"
    UPDATE = "update_norm"


_LISTS = {
    Measure.GRADIENT: ("grad_norms",),
    Measure.RATIO: ("update_norms", "weight_norms"),
    Measure.WEIGHT: ("norms",),
    Measure.UPDATE: ("update_norms",),
}


def key_of(whole: Whole) -> Key:
    return whole.model, whole.stage, whole.parameter


@dataclass(eq=False)
class Cells:
    """Each array has a row for each group, and a column for each `width` steps from `first`."""

    first: int
    width: int
    high: Array  # the largest finite value
    high_step: Array
    low: Array
    low_step: Array
    broken_step: Array  # the first at which it was not finite, or -1
    has_zero: Array  # at each step, the value of one of its parameters was zero
    error: float = 0.0  # of estimates, relative
    after_clipping: bool = False

    @property
    def starts(self) -> Array:
        return self.first + self.width * np.arange(self.high.shape[1])

    @property
    def is_measured(self) -> Array:
        return ~np.isnan(self.high) | (self.broken_step >= 0)


def has_gradients(store: Store, run: Assessment) -> bool:
    """Older logs have only the norms of weights."""
    of_run = f"run_id = {literal(run.run_id)}"
    return bool(store.rows(f"SELECT 1 FROM internal.all_norm_lists WHERE {of_run} LIMIT 1"))


def read(
    store: Store, run: Assessment, scope: Scope, groups: Sequence[Sequence[Key]], measure: Measure
) -> Cells:
    """With all attempts, steps that were trained again are the later attempt's."""
    spans = list(_spans(run, scope))
    begin, end = min(span[1] for span in spans), max(span[2] for span in spans)
    left, right = scope.window or (begin, end)
    first, last = max(begin, round(left)), min(end, round(right))
    width = max(1, -(-(last - first + 1) // COLUMNS))
    first = max(begin, first - PAST * width) // width * width
    shape = len(groups), max(0, (last - first) // width + 1)
    high, low = np.full((2, *shape), np.nan)
    high_step, low_step, broken_step, skipped_step = np.full((4, *shape), -1)
    cells = Cells(first, width, high, high_step, low, low_step, broken_step, np.ones(shape, bool))
    for attempt, since, until in spans:
        reader = _Reader(store, run, attempt, groups, measure)
        for steps, values, has_zero in reader.chunks(max(first, since), min(last, until)):
            _add(cells, skipped_step, steps, values, has_zero)
        cells.error = max(cells.error, reader.error)
        cells.after_clipping |= reader.after_clipping
    # A gradient scaler overflows now and then by design, which must not hide the steps around.
    np.copyto(broken_step, skipped_step, where=~cells.is_measured)
    cells.has_zero &= high > 0
    return cells


def _spans(run: Assessment, scope: Scope) -> Iterator[tuple[int, int, int]]:
    """Each attempt, with the first and last of the job's steps that are drawn from it."""
    starts, resumed = dict(run.starts), None
    for attempt in sorted({whole.attempt for whole in run.wholes}, reverse=True):
        if scope.attempt in (None, attempt):
            start = starts.get(attempt, 0)
            end = max((one.job_step for one in run.members if one.attempt == attempt), default=0)
            yield attempt, start + bool(start), end if resumed is None else min(end, resumed)
            if end > start:
                kept = start if start else -1
                resumed = kept if resumed is None else min(kept, resumed)


def _add(cells: Cells, skipped: Array, steps: pd.DataFrame, values: Array, zero: Array) -> None:
    """`values` and `zero` have a row for each of `steps`."""
    at, overflowed = steps["job_step"].to_numpy(), steps["overflow"].to_numpy()[:, None]
    columns = (at - cells.first) // cells.width
    edges = [0, *np.flatnonzero(np.diff(columns)) + 1, len(at)]
    for rows in map(slice, edges, edges[1:]):
        column, own, when = columns[rows.start], values[rows], at[rows]
        finite, broken = np.isfinite(own), np.isinf(own)
        for sign, best, step in (1, cells.high, cells.high_step), (-1, cells.low, cells.low_step):
            signed = np.where(finite, sign * own, -np.inf)
            is_new = finite.any(0) & ~(signed.max(0) <= sign * best[:, column])
            best[is_new, column] = sign * signed.max(0)[is_new]
            step[is_new, column] = when[signed.argmax(0)][is_new]
        for step, found in (cells.broken_step, broken & ~overflowed[rows]), (skipped, broken):
            is_new = found.any(0) & (step[:, column] < 0)
            step[is_new, column] = when[found.argmax(0)][is_new]
        cells.has_zero[:, column] &= (zero[rows] | ~finite).all(0)


class _Reader:
    """One attempt's values, by step and group."""

    def __init__(
        self,
        store: Store,
        run: Assessment,
        attempt: int,
        groups: Sequence[Sequence[Key]],
        measure: Measure,
    ) -> None:
        self._store, self._measure = store, measure
        self._of_run = f"run_id = {literal(run.run_id)}"
        self._of_attempt = f"{self._of_run} AND attempt = {attempt:d}"
        self.error, self.after_clipping = 0.0, False
        known = {key_of(whole): whole for whole in run.wholes if whole.attempt == attempt}
        self._wholes = [known.get(key) for group in groups for key in group]
        self._edges = np.cumsum([0, *map(len, groups[:-1])])
        self._held: dict[int, list[int]] = defaultdict(list)  # by rank: places in `_wholes`
        self._shards = np.zeros(len(self._wholes), np.int32)
        is_weight = measure is Measure.WEIGHT
        self._is_expected = np.array([bool(w and (is_weight or w.trainable)) for w in self._wholes])
        for place, whole in enumerate(self._wholes):
            for rank in () if whole is None else whole.ranks if is_weight else whole.updating_ranks:
                self._held[rank].append(place)
                self._shards[place] += 1
        query = f"""SELECT names, list(model) AS models, list(parameter) AS parameters,
            list(position) AS positions FROM internal.all_parameters WHERE {self._of_run}
            GROUP BY names"""
        self._tables = {
            names: dict(zip(zip(models, parameters, strict=True), positions, strict=True))
            for names, models, parameters, positions in (r.values() for r in store.rows(query))
        }
        self._plans: dict[tuple[int, str], tuple[Any, Any]] = {}

    def chunks(self, first: int, last: int) -> Iterator[tuple[pd.DataFrame, Array, Array]]:
        """Steps in order, each group's values at them, and whether a parameter's is zero."""
        if not self._held:
            return
        steps = self._store.frame(
            f"""SELECT step, min(attempt_step + coalesce(start, 0)) AS job_step,
                coalesce(bool_or(overflow), false) AS overflow
            FROM internal.all_steps LEFT JOIN internal.attempts USING (run_id, attempt)
            WHERE {self._of_attempt} AND rank IN {numbers(self._held)}
            GROUP BY step HAVING job_step BETWEEN {first:d} AND {last:d} ORDER BY step"""
        )
        widest = max(map(len, self._tables.values()), default=1)
        size = max(1, _VALUES_AT_ONCE // (widest * len(self._held) + len(self._wholes)))
        for start in range(0, len(steps), size):
            chunk = steps.iloc[start : start + size]
            if len(lists := self._lists(chunk["step"].iloc[0], chunk["step"].iloc[-1])):
                chunk = chunk[chunk["step"].isin(lists["step"])]
                lists = lists[lists["step"].isin(chunk["step"])]
                yield chunk, *self._values(chunk["step"].to_numpy(), lists)

    def _lists(self, first: int, last: int) -> pd.DataFrame:
        columns, within = _LISTS[self._measure], f"step BETWEEN {first:d} AND {last:d}"
        own = f"{self._of_attempt} AND rank IN {numbers(self._held)} AND {within}"
        if self._measure is Measure.WEIGHT:
            return self._store.frame(
                f"""SELECT step, rank, names, norms
                FROM (FROM internal.all_checksum_lists WHERE {self._of_run} AND {within})
                JOIN (SELECT list, rank FROM internal.all_steps WHERE {own}) USING (list)
                WHERE norms IS NOT NULL"""
            )
        lists = self._store.frame(
            f"""SELECT step, rank, names, {", ".join(columns)},
                coalesce(update_error, 0) AS error, coalesce(after_clipping, false) AS clipped
            FROM internal.all_norm_lists
            WHERE {own} AND {" AND ".join(f"{one} IS NOT NULL" for one in columns)}"""
        )
        if self._measure is Measure.GRADIENT:
            self.after_clipping |= bool(lists["clipped"].any())
        else:
            self.error = max([self.error, *lists["error"].unique()])
        return lists

    def _plan(self, rank: int, names: str) -> tuple[Any, Any]:
        """Places in `_wholes` that a rank's lists fill, and their positions in those."""
        if (rank, names) not in self._plans:
            table, held = self._tables.get(names, {}), self._held[rank]
            found = [
                (place, table[whole.model, whole.parameter])
                for place in held
                if (whole := self._wholes[place]) and (whole.model, whole.parameter) in table
            ]
            places, positions = np.array(found, np.intp).reshape(-1, 2).T
            self._plans[rank, names] = _sliced(places), _sliced(positions)
        return self._plans[rank, names]

    def _values(self, steps: Array, lists: pd.DataFrame) -> tuple[Array, Array]:
        columns = _LISTS[self._measure]
        sums = np.zeros((len(columns), len(steps), len(self._wholes)))
        reports = np.zeros(sums.shape[1:], np.int32)
        for (rank, names), own in lists.groupby(["rank", "names"]):
            places, positions = self._plan(cast(int, rank), str(names))
            rows = _sliced(steps.searchsorted((own := own.sort_values("step"))["step"]))
            is_block = isinstance(rows, slice) or isinstance(places, slice)
            block = (rows, places) if is_block else np.ix_(rows, places)
            reports[block] += 1
            for total, column in zip(sums, columns, strict=True):
                stored = np.concatenate(own[column].to_numpy()).reshape(len(own), -1)[:, positions]
                total[block] += _squares(np.asarray(stored))
        # Until each of its shards has been reported, a group's sum would be too small.
        is_whole = reports == self._shards
        is_pending = self._in_groups(~is_whole & self._is_expected)
        is_known = is_whole & (reports > 0) & ~np.isnan(sums[0])
        has_zero = self._in_groups(is_known & (sums[0] == 0))
        np.copyto(sums, 0, where=~is_known)
        values, *below = np.sqrt(np.add.reduceat(sums, self._edges, axis=2))
        if below:
            with np.errstate(all="ignore"):
                ratio = np.where(below[0] > 0, values / below[0], np.nan)
            values = np.where(np.isinf(values), np.inf, ratio)
        values[is_pending | ~self._in_groups(is_known)] = np.nan
        return values, has_zero

    def _in_groups(self, flags: Array) -> Array:
        """Whether any of each group's is set. Mostly, every step has the same."""
        rows = flags[:1] if (flags == flags[0]).all() else flags
        return np.logical_or.reduceat(rows, self._edges, axis=1).repeat(len(flags) // len(rows), 0)


def _squares(stored: Array) -> Array:
    if stored.dtype == np.uint16:
        return _SQUARES.take(stored)
    squares: Array = np.square(stored, dtype=float)
    squares[np.isnan(stored)] = np.inf
    return squares


def _sliced(indices: Array) -> Any:
    """A slice where one does the same, since that copies nothing."""
    is_run = len(indices) and (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_run else indices
