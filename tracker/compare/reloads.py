"""Rewrites the log of a process that resumes by itself, as if it had been started again each time.

Such a process builds a new model and optimizer, and loads them. The old ones may stay alive.
"""

import base64
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracker.logs.arrays import unpack
from tracker.runners.probe.checksums.definition import whole_digest
from tracker.runners.probe.events import (
    BaselineEvent,
    Event,
    OutputsEvent,
    ParameterRow,
    ParametersEvent,
    ResumedEvent,
    SettingsEvent,
    StepEvent,
)
from tracker.runners.probe.record import Record
from tracker.runners.probe.sketches.definition import RECORD

R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Reload:
    """The events after it count their steps from 1 again."""

    start: int  # the job's steps before it


def changed(record: R, **fields: Any) -> R:
    return type(record)(**vars(record) | fields)


def pack(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()


def kept_sketches(packed: str | None, positions: Sequence[int]) -> str | None:
    """The records of these positions, each renumbered by its place among them."""
    if packed is None:
        return None
    records = unpack(packed, "<f4").reshape(-1, RECORD)
    records = records[np.isin(records[:, 0], positions)]
    records[:, 0] = np.searchsorted(positions, records[:, 0])
    return pack(records)


def with_reloads(logged: Iterable[Event]) -> Iterator[Event | Reload]:
    rewriter = _Rewriter()
    for event in logged:
        yield from rewriter.see(event)


class _Rewriter:
    def __init__(self) -> None:
        self._first: Sequence[ParameterRow] = ()
        self._table = ParametersEvent(rows=[])
        self._kept: list[int] = []  # its positions without those of old models
        self._is_table_due = False
        self._waiting: list[Event] = []  # for a step, which shows whether a reload came before them
        self._settings: dict[int, SettingsEvent] = {}
        self._stepped: set[int] = set()
        self._steps: dict[str | None, int] = {}  # the job's, by the digest of the weights
        self._start = self._skipped = 0  # the job's steps and the log's, before the last reload

    def see(self, event: Event) -> Iterator[Event | Reload]:
        match event:
            case ParametersEvent():
                self._table, self._is_table_due = event, True
                self._first = self._first or event.rows
            case SettingsEvent() | ResumedEvent() | OutputsEvent():
                self._waiting.append(event)
            case StepEvent():
                yield from self._step(event)

    def _step(self, event: StepEvent) -> Iterator[Event | Reload]:
        waiting, self._waiting = self._waiting, []
        resumed = next((one for one in waiting if isinstance(one, ResumedEvent)), None)
        optimizers = {0} if event.optimizers is None else set(event.optimizers)
        is_loaded = event.restored or (resumed is not None and not resumed.later)
        is_new = self._stepped.isdisjoint(optimizers) or (resumed and not resumed.continued)
        if is_reload := bool(event.step > 1 and is_loaded and is_new):
            ended = self._start + event.step - 1 - self._skipped
            self._skipped, self._is_table_due = event.step - 1, True
        table = self._current_table() if self._is_table_due else None
        if is_reload:
            digest = self._digest(resumed.digests) if resumed else None
            self._start = self._steps.get(digest) or ended
            yield Reload(self._start)
        yield from [table] if table else ()
        if is_reload:
            yield BaselineEvent(step=0, digest=digest)
            yield from (one for n, one in self._settings.items() if n in optimizers)
        for one in waiting:
            if isinstance(one, SettingsEvent):
                self._settings[one.optimizer] = one
            elif isinstance(one, ResumedEvent | OutputsEvent):
                one = changed(one, step=one.step - self._skipped)
            yield one
        self._stepped |= optimizers if event.step else set()
        event = self._rewritten(event)
        if event.digest is not None:
            self._steps[event.digest] = self._start + event.step
        yield event

    def _current_table(self) -> ParametersEvent:
        rows, self._is_table_due = self._table.rows, False
        names = _successors(self._first, rows) if self._skipped else {}
        names = {row.model: row.model for row in rows} | names
        self._kept = [at for at, row in enumerate(rows) if names[row.model]]
        kept = [changed(rows[at], model=names[rows[at].model]) for at in self._kept]
        return changed(self._table, rows=kept)

    def _picked(self, packed: str | None, dtype: str) -> Any:
        values = unpack(packed or "", dtype)
        return values[self._kept] if len(values) == len(self._table.rows) else None

    def _digest(self, digests: str | None) -> str | None:
        kept = self._picked(digests, "<u8")
        return None if kept is None else whole_digest(array("Q", kept.tolist()))

    def _rewritten(self, event: StepEvent) -> StepEvent:
        kept, event = self._kept, changed(event, step=event.step - self._skipped)
        if len(kept) == len(self._table.rows):
            return event
        event.digest, marks = self._digest(event.digests), self._picked(event.gradients, "<u2")
        event.gradients = None if marks is None else pack(marks)
        for name in ("weight_sketches", "gradient_sketches", "prior_sketches"):
            setattr(event, name, kept_sketches(getattr(event, name), kept))
        for name in ("no_gradients", "partial_gradients"):
            setattr(event, name, np.flatnonzero(np.isin(kept, getattr(event, name))).tolist())
        state = event.state_sketches or {}
        event.state_sketches = {key: kept_sketches(state[key], kept) or "" for key in state}
        return event


def _successors(first: Sequence[ParameterRow], rows: Sequence[ParameterRow]) -> dict[str, str]:
    """For each model, the name of the first one that it stands for; empty if it has been replaced.

    Of models with the same parameters, those whose optimizers came last are in use.
    """
    before = _models_by_contents(first)
    names: dict[str, str] = {}
    newest: dict[str, int] = {}
    for row in rows:
        number = -1 if row.optimizer is None else row.optimizer
        newest[row.model] = max(newest.get(row.model, -1), number)
    for contents, models in _models_by_contents(rows).items():
        if originals := before.get(contents):
            in_use = sorted(models, key=newest.__getitem__)[-len(originals) :]
            in_use.sort(key=models.index)
            names |= dict.fromkeys(models, "") | dict(zip(in_use, originals, strict=False))
    return names


def _models_by_contents(rows: Sequence[ParameterRow]) -> dict[tuple[Any, ...], list[str]]:
    contents: dict[str, list[Any]] = {}
    for row in rows:
        contents.setdefault(row.model, []).append((row.name, *row.shape))
    models: dict[tuple[Any, ...], list[str]] = {}
    for model, own in contents.items():
        models.setdefault(tuple(own), []).append(model)
    return models
