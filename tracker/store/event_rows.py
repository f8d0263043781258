"""Turns the events of one log into rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import NDArray

from tracker.analysis.step_count import Holdings, StepCount, holdings, model_name
from tracker.logs.arrays import unpack
from tracker.logs.decoder import UnknownEvent, logged_fields
from tracker.logs.metric_values import MetricValues
from tracker.logs.parameter_rows import CommonRows, ParameterRows
from tracker.runners.probe import events
from tracker.runners.probe.log import spell_non_finite
from tracker.store import schema
from tracker.store.code_rows import code_rows
from tracker.store.connection import Row, utf8
from tracker.store.files import digest_of_all, short_hash
from tracker.store.loader import Bulk, Labels, Loader
from tracker.store.phase_rows import phase_rows

# These are most of a log, so `events.data` is left null for them.
_FREQUENT = (
    events.StepEvent,
    events.MetricsEvent,
    events.PackedMetricsEvent,
    events.HeartbeatEvent,
    events.CollectivesEvent,
    events.ConsoleEvent,
    events.MediaEvent,
    events.OverflowEvent,
    events.ParametersEvent,
    events.SystemEvent,
    events.CodeEvent,
)
_MAX_REMEMBERED_LISTS = 500_000
_DTYPES = {"UBIGINT": "<u8", "BIGINT": "<i8", "INTEGER": "<i4", "USMALLINT": "<u2", "FLOAT": "<f4"}


@dataclass
class Cursor:
    """A row of `internal.logs`: how far a log has been read, and what later events depend on."""

    run_id: str
    log: str
    position: int = 0
    attempt: int = 0
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    names: str | None = None  # a hash of the parameters that its packed arrays now stand for
    width: int = 0  # how many they are
    tables: int = 0  # `parameters` events so far
    lines: int = 0  # console lines so far
    saves: int = 0  # `saved` and `renamed` events so far
    count: StepCount = field(default_factory=StepCount)
    holdings: Holdings = field(default_factory=dict)

    @classmethod
    def from_row(cls, row: Row) -> Self:
        count, held = (json.loads(row[column] or "{}") for column in ("count", "holdings"))
        row.update(count=StepCount(**count), holdings=held)
        return cls(**row)

    def to_row(self) -> Row:
        return vars(self) | {"count": vars(self.count)}


@dataclass
class SharedRows:
    """What a run has stored already, so that its replicas share one copy."""

    names: set[str] = field(default_factory=set)
    # List numbers by content. Forgetting one is harmless: it is stored again under a new number.
    lists: dict[str, int] = field(default_factory=dict)
    next_list: int = 0
    # With their hash and holdings, for the next rank that has the same.
    last_parameters: tuple[CommonRows, str, Holdings] | None = None


class EventRows:
    def __init__(self, cursor: Cursor, shared: SharedRows, loader: Loader) -> None:
        self._cursor = cursor
        self._shared = shared
        self._loader = loader

    def see(self, event: events.Event) -> None:
        cursor = self._cursor
        match event:
            case events.StepEvent():
                self._step(event)
            case events.MetricsEvent():
                common = self._when(event.train_step) | {"step": event.step, "source": event.source}
                self._add(schema.METRICS, event, _by_key(event.values, common))
            case events.PackedMetricsEvent():
                row = self._when(event.train_step) | {"source": event.source}
                self._add(schema.METRICS, event, _by_value(MetricValues.unpack(event), row))
            case events.SystemEvent():
                process = {"host": cursor.host, "pid": event.pid or cursor.pid}
                self._add(schema.SYSTEM, event, _by_key(event.values, process))
            case events.ConsoleEvent():
                common = self._when(event.train_step) | {"stream": event.stream}
                for line in event.lines:
                    cursor.lines += 1
                    self._add(
                        schema.CONSOLE, event, {"number": cursor.lines, "line": line} | common
                    )
            case events.MediaEvent():
                row = self._when(event.train_step)
                row.update(step=event.step, key=event.key)
                for number, values in enumerate(event.rows or (), event.first_row):
                    cells = dict(zip(event.columns or (), values, strict=False))
                    self._add(schema.TABLE_ROWS, event, {"number": number, "cells": cells} | row)
                row["kind"] = event.kind
                self._add(schema.MEDIA, event, row | {"data": _json_without(event, "rows", *row)})
            case events.CollectivesEvent():
                self._add(schema.COLLECTIVES, event, self._calls(event.entries))
            case events.SavedEvent():
                keys = [tensor.key for tensor in event.tensors]
                self._checkpoint(event, bytes=event.bytes, keys=keys, **_digests(event))
            case events.LoadedEvent() if event.tensors:
                row = {"step": event.step, "attempt_step": cursor.count.at(event.step)}
                row.update(_digests(event), path=event.path, distributed=event.distributed)
                self._add(schema.LOADS, event, row)
            case events.CodeEvent():
                attempt = event.attempt if cursor.rank is None else cursor.attempt
                recorded = {"run_id": cursor.run_id, "attempt": attempt, "time": event.time}
                for table, fields in code_rows(event):
                    self._loader.add(table, fields | recorded)
            case events.RenamedEvent():
                self._checkpoint(event, renamed_to=event.to)
            case events.ParametersEvent():
                self._parameters(event)
            case events.ProcessEvent():
                cursor.attempt, cursor.rank = event.attempt or 0, event.rank
                cursor.host, cursor.pid = event.host or None, event.pid or None
        row = {"type": event.type if isinstance(event, UnknownEvent) else event.TYPE}
        if not isinstance(event, _FREQUENT):
            # A checkpoint lists every tensor, on every rank.
            row["data"] = _json_without(event, "tensors", "untouched")
        self._add(schema.EVENTS, event, row)

    def _add(self, table: schema.Table, event: events.Event, row: Row) -> None:
        cursor = self._cursor
        row["run_id"], row["attempt"], row["rank"] = cursor.run_id, cursor.attempt, cursor.rank
        row.setdefault("time", event.time)
        self._loader.add(table, row)

    def _when(self, train_step: int | None) -> Row:
        attempt_step = None if train_step is None else self._cursor.count.at(train_step)
        return {"train_step": train_step, "attempt_step": attempt_step}

    def _calls(self, calls: list[events.Collective]) -> Bulk:
        steps = [call.step for call in calls]
        counted = {step: self._cursor.count.at(step) for step in set(steps)}
        return Bulk(
            step=steps,
            attempt_step=list(map(counted.get, steps)),
            process_group=[call.group for call in calls],
            seq=[call.seq for call in calls],
            op=[call.op for call in calls],
            peer=[call.peer for call in calls],
        )

    def _step(self, event: events.StepEvent) -> None:
        count, held = self._cursor.count, self._cursor.holdings
        row: Row = {
            "step": event.step,
            "seconds": event.seconds,
            "loss": event.loss,
            "grad_norm": event.grad_norm,
            "overflow": event.overflow,
            "scale": event.scale,
            "lr": event.lr,
            "samples": event.sample_count,
            "tokens": event.token_count,
            "digest": event.digest,
            "list": self._checksum_list(event),
        }
        if event.step:
            count.see(event)
            row["model"] = model_name(held, event.optimizers or (0,))
            if event.losses is not None:
                losses = {model_name(held, [n]) or str(n): one for n, one in event.losses.items()}
                row["losses"] = spell_non_finite(losses)
        row["attempt_step"] = count.steps
        self._add(schema.STEPS, event, row)
        for row in phase_rows(event):
            self._add(schema.PHASES, event, row)
        self._norm_list(event)

    def _norm_list(self, event: events.StepEvent) -> None:
        cursor = self._cursor
        try:
            row = Bulk(
                (name, _unpack(packed, "USMALLINT", cursor.width))
                for name in schema.NORM_ARRAYS
                if (packed := getattr(event, name))
            )
        except ValueError:  # as in `_checksum_list`
            return
        if row:
            row.update(step=event.step, attempt_step=cursor.count.steps, names=cursor.names)
            row.update(update_error=event.update_error, after_clipping=event.after_clipping)
            self._add(schema.NORM_LISTS, event, row)

    def _checksum_list(self, event: events.StepEvent) -> int | None:
        """Stores the step's packed arrays unless a replica has, and returns their row's number."""
        if event.digests is None:
            return None
        cursor, shared = self._cursor, self._shared
        arrays = [one.packed(event) or "" for one in schema.PER_PARAMETER]
        content = short_hash(utf8(f"{event.step} {cursor.names} {' '.join(arrays)}"))
        if content in shared.lists:
            return shared.lists[content]
        try:
            row = Bulk(
                (one.column.stored_name, _unpack(packed, one.item_type, cursor.width))
                for one, packed in zip(schema.PER_PARAMETER, arrays, strict=True)
                if packed
            )
        except ValueError:  # damage took the `parameters` event that names them
            return None
        number = shared.next_list
        row.update(run_id=cursor.run_id, list=number, step=event.step)
        row.update(names=cursor.names, content=content)
        self._loader.add(schema.CHECKSUM_LISTS, row)
        if len(shared.lists) >= _MAX_REMEMBERED_LISTS:
            shared.lists.clear()
        shared.lists[content], shared.next_list = number, number + 1
        return number

    def _parameters(self, event: events.ParametersEvent) -> None:
        cursor, shared, own = self._cursor, self._shared, ParameterRows.of(event.rows)
        if not shared.last_parameters or shared.last_parameters[0] is not own.common:
            held = holdings((one.optimizer, one.model, one.name) for one in own.common.rows)
            shared.last_parameters = own.common, self._names(own.common), held
        _, cursor.names, cursor.holdings = shared.last_parameters
        cursor.width, cursor.tables = len(own), cursor.tables + 1
        row: Row = {"version": cursor.tables, "names": cursor.names}
        row["offsets"] = (
            list(map(own.offsets().get, range(len(own)))) if own.common.shards else None
        )
        self._add(schema.PARAMETER_TABLES, event, row)

    def _names(self, common: CommonRows) -> str:
        """Stores the rows unless another rank has, and returns their hash."""
        rows = [_parameter_row(parameter) for parameter in common.rows]
        if (names := short_hash(json.dumps(rows).encode())) not in self._shared.names:
            self._shared.names.add(names)
            for position, row in enumerate(rows):
                key = {"run_id": self._cursor.run_id, "names": names, "position": position}
                self._loader.add(schema.PARAMETERS, row | key)
        return names

    def _checkpoint(self, event: events.SavedEvent | events.RenamedEvent, **row: Any) -> None:
        cursor = self._cursor
        cursor.saves += 1
        row.update(number=cursor.saves, path=event.path)
        row.update(step=event.step, attempt_step=cursor.count.at(event.step))
        self._add(schema.CHECKPOINTS, event, row)


def _parameter_row(parameter: events.ParameterRow) -> Row:
    return {
        "model": parameter.model,
        "parameter": parameter.name,
        "shape": parameter.shape,
        "dtype": parameter.dtype,
        "module": parameter.module or None,
        "trainable": parameter.trainable,
        "optimizer": parameter.optimizer,
        "full_shape": parameter.full_shape,
        "placements": [axis.placement for axis in parameter.mesh] or None,
    }


def _digests(event: events.CheckpointEvent) -> Row:
    digests = [int(tensor.digest, 16) for tensor in event.tensors]
    return {"digest": digest_of_all(digests), "digests": digests}


def _by_key(values: Mapping[str, float], common: Row) -> Bulk:
    return Bulk(common, key=list(values), value=list(values.values()))


def _by_value(logged: MetricValues, common: Row) -> Bulk:
    row = Bulk(common, key=Labels(logged.keys, logged.columns), value=logged.values)
    row.update(step=logged.steps[logged.rows], time=logged.times[logged.rows])
    return row


def _unpack(packed: str, item_type: str, count: int) -> NDArray[Any]:
    values = unpack(packed, _DTYPES[item_type])
    if len(values) != count:
        raise ValueError(f"{len(values)} values for {count} parameters")
    return values


def _json_without(event: events.Event, *keys: str) -> Row:
    """The line as the log holds it, with any fields that this version does not know."""
    left_out = {"type", "time", *keys}
    return {key: value for key, value in logged_fields(event).items() if key not in left_out}
