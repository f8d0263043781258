"""Sums one attempt's norms over shards and over groups of parameters, step by step.

It sums what the view `parameter_norms` sums, but as arrays: a long run has too many rows there.
In them, NaN is a norm that was not measured, and infinity one that was not finite.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracker.analysis.assessment import Assessment, Whole
from tracker.runners.probe.norm_codes import ABSENT, HIGHEST, NON_FINITE, ONE, PER_DOUBLING, ZERO
from tracker.store.connection import literal, numbers
from tracker.store.store import Store

MAX_VALUES = 48 << 20  # in the lists of the steps that are read
_VALUES_AT_ONCE = 2 << 20

Key = tuple[str, int | None, str]  # a parameter's model, stage and name
Array = NDArray[Any]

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


class LayerReader:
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
        self.error, self.after_clipping, self.is_sampled = 0.0, False, False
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
        wanted = {(whole.model, whole.parameter) for whole in self._wholes if whole}
        used = [own[key] for own in self._tables.values() for key in wanted & own.keys()]
        self._span = range(min(used, default=0), max(used, default=-1) + 1)  # of each list
        self._plans: dict[tuple[int, str], tuple[Any, Any]] = {}

    def chunks(
        self, first: int, last: int, width: int
    ) -> Iterator[tuple[pd.DataFrame, Array, Array]]:
        """Steps in order, each group's values at them, and whether a parameter's is zero.

        Where those are too many, of each `width` steps the one with the largest gradient norm.
        """
        if not self._span:
            return
        steps = self._steps(first, last)
        values = len(steps) * len(self._held) * max(map(len, self._tables.values()))
        if values > MAX_VALUES and width > 1:
            steps = steps.loc[steps.groupby(steps["job_step"] // width)["peak"].idxmax()]
            self.is_sampled = True
        size = max(1, _VALUES_AT_ONCE // (len(self._span) * len(self._held) + len(self._wholes)))
        for start in range(0, len(steps), size):
            chunk = steps.iloc[start : start + size]
            if len(lists := self._lists(chunk["step"].tolist())):
                chunk = chunk[chunk["step"].isin(lists["step"])]
                lists = lists[lists["step"].isin(chunk["step"])]
                yield chunk, *self._values(chunk["step"].to_numpy(), lists)

    def _steps(self, first: int, last: int) -> pd.DataFrame:
        """Those that may have the measure."""
        has_it = "list IS NOT NULL"
        if self._measure is not Measure.WEIGHT:
            kind = "true" if self._measure is Measure.GRADIENT else "update_error IS NOT NULL"
            has_it = (
                f"step IN (SELECT step FROM internal.all_norm_lists WHERE {self._own} AND {kind})"
            )
        return self._store.frame(
            f"""SELECT step, min(attempt_step + coalesce(start, 0)) AS job_step,
                coalesce(bool_or(overflow), false) AS overflow,
                max(if(overflow, 0, least(coalesce(grad_norm, 0), 1e300))) AS peak
            FROM internal.all_steps LEFT JOIN internal.attempts USING (run_id, attempt)
            WHERE {self._own} AND {has_it}
            GROUP BY step HAVING job_step BETWEEN {first:d} AND {last:d} ORDER BY step"""
        )

    @property
    def _own(self) -> str:
        return f"{self._of_attempt} AND rank IN {numbers(self._held)}"

    def _lists(self, steps: list[int]) -> pd.DataFrame:
        within = f"step BETWEEN {steps[0]:d} AND {steps[-1]:d}"
        within += f" AND step IN {numbers(steps)}" if self.is_sampled else ""
        columns, span = _LISTS[self._measure], self._span
        parts = ", ".join(f"{one}[{span.start + 1}:{span.stop}] AS {one}" for one in columns)
        if self._measure is Measure.WEIGHT:
            return self._store.frame(
                f"""SELECT step, rank, names, norms FROM (
                    SELECT step, list, names, {parts} FROM internal.all_checksum_lists
                    WHERE {self._of_run} AND {within} AND norms IS NOT NULL
                ) JOIN (SELECT list, rank FROM internal.all_steps WHERE {self._own} AND {within})
                USING (list)"""
            )
        lists = self._store.frame(
            f"""SELECT step, rank, names, {parts},
                coalesce(update_error, 0) AS error, coalesce(after_clipping, false) AS clipped
            FROM internal.all_norm_lists WHERE {self._own} AND {within}
                AND {" AND ".join(f"{one} IS NOT NULL" for one in columns)}"""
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
                (place, table[whole.model, whole.parameter] - self._span.start)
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
        is_broken = np.zeros(reports.shape, bool)
        for (rank, names), own in lists.groupby(["rank", "names"]):
            places, positions = self._plan(cast(int, rank), str(names))
            rows = _sliced(steps.searchsorted((own := own.sort_values("step"))["step"]))
            is_block = isinstance(rows, slice) or isinstance(places, slice)
            block = (rows, places) if is_block else np.ix_(rows, places)
            reports[block] += 1
            for total, column in zip(sums, columns, strict=True):
                stored = np.asarray(np.concatenate(own[column].to_numpy()))
                squares = _squares(stored.reshape(len(own), len(stored) // len(own))[:, positions])
                total[block] += squares
                is_broken[block] |= np.isinf(squares)
        sums[0, is_broken] = np.inf  # whatever its other shards are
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
