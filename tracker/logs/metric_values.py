"""Logged numbers as arrays, which is how `packed_metrics` events are read and written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tracker.logs.arrays import pack, unpack
from tracker.runners.probe.events import MetricsEvent, PackedMetricsEvent

NO_STEP = -(2**63)


@dataclass(frozen=True)
class MetricValues:
    """Rows, each of which has a step, a time and values for some of the keys."""

    keys: list[str]
    steps: NDArray[np.int64]  # one for each row
    times: NDArray[np.float64]
    values: NDArray[np.float64]  # row after row
    rows: NDArray[np.integer[Any]]  # one for each value
    columns: NDArray[np.integer[Any]]  # likewise: positions in `keys`

    @classmethod
    def of(cls, events: Sequence[MetricsEvent]) -> Self:
        keys = [key for event in events for key in event.values]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        return cls(
            list(places),
            np.array([NO_STEP if one.step is None else one.step for one in events], np.int64),
            np.array([event.time for event in events], float),
            np.array([value for event in events for value in event.values.values()], float),
            np.arange(len(events)).repeat([len(event.values) for event in events]),
            np.fromiter(map(places.__getitem__, keys), np.intp, len(keys)),
        )

    @classmethod
    def unpack(cls, event: PackedMetricsEvent) -> Self:
        """Raises `ValueError` if its arrays do not fit together, which the decoder checks."""
        values, width = unpack(event.values, "<f8"), len(event.keys)
        if event.steps is None:
            steps = np.array([NO_STEP if event.step is None else event.step])
        else:
            steps = unpack(event.steps, "<i8")
        count = len(steps)
        times = np.full(count, event.time) if event.times is None else unpack(event.times, "<f8")
        if event.cells is None:
            fits, cells = len(values) == count * width, np.arange(len(values))
        else:
            cells = unpack(event.cells, "<u4").astype(np.intp)
            fits = len(values) == len(cells) and cells.max(initial=0) < count * width
        if not (fits and len(values) and len(times) == count and steps.dtype == np.int64):
            raise ValueError("`values` does not fit `keys`, `steps`, `times` and `cells`")
        rows = cells // width
        return cls(event.keys, steps, times, values, rows, cells - rows * width)

    def pack(self) -> PackedMetricsEvent:
        """Its rows times its keys must be below 2^32."""
        steps, times, rows = self.steps, self.times, self.rows
        goes_on = (steps[1:] == steps[:-1]) & (times[1:] == times[:-1])
        if goes_on.any():  # a source with a row for each value
            is_new = np.append(True, ~goes_on)
            is_new[rows[1:][self.columns[1:] <= self.columns[:-1]]] = True
            steps, times, rows = steps[is_new], times[is_new], (is_new.cumsum() - 1)[rows]
        width, time = len(self.keys), times.max().item()
        event = PackedMetricsEvent(time=time, keys=self.keys, values=pack(self.values, "<f8"))
        event.steps = pack(steps, "<i8")
        if times.min() < time:
            event.times = pack(times, "<f8")
        cells = rows * width + self.columns
        if len(cells) != len(steps) * width or (cells[1:] <= cells[:-1]).any():
            event.cells = pack(cells, "<u4")
        return event

    def __len__(self) -> int:
        return len(self.values)

    def has_key(self, test: Callable[[str], bool]) -> NDArray[np.bool_]:
        """For each value, whether its key passes."""
        return np.fromiter(map(test, self.keys), bool)[self.columns]

    def only(self, chosen: NDArray[Any] | slice) -> Self:
        """Some of its values, in their order, and only the rows and keys that have any."""
        rows, columns = self.rows[chosen], self.columns[chosen]
        is_first = np.diff(rows, prepend=-1) != 0
        is_used = np.bincount(columns, minlength=len(self.keys)) > 0
        return replace(
            self,
            keys=[self.keys[column] for column in np.flatnonzero(is_used).tolist()],
            steps=self.steps[rows[is_first]],
            times=self.times[rows[is_first]],
            values=self.values[chosen],
            rows=is_first.cumsum() - 1,
            columns=(is_used.cumsum() - 1)[columns],
        )

    def events(self) -> Iterator[MetricsEvent]:
        """One for each row that has a value."""
        keys = [self.keys[column] for column in self.columns.tolist()]
        values = self.values.tolist()
        starts = np.flatnonzero(np.diff(self.rows, prepend=-1)).tolist()
        for start, end in zip(starts, [*starts[1:], None], strict=False):
            row = self.rows.item(start)
            yield MetricsEvent(
                time=self.times.item(row),
                step=None if (step := self.steps.item(row)) == NO_STEP else step,
                values=dict(zip(keys[start:end], values[start:end], strict=True)),
            )
