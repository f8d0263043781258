"""Picks the events of a run that a fingerprint keeps. None of them names a host or a path."""

import base64
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracker.analysis.steps import Parameter
from tracker.compare.recording import Recording
from tracker.compare.shards import corner, shards_of
from tracker.compare.sketch import SUM, Sketch, joined
from tracker.logs.arrays import unpack
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import all_events
from tracker.runners.probe import events
from tracker.runners.probe.events import Event, OutputsEvent, ProcessEvent, StepEvent
from tracker.runners.probe.flatten import flatten
from tracker.runners.probe.sketches.definition import RECORD, matrix_shape

_MAX_SKETCH_BYTES = 500_000  # before compression; the steps that a verdict needs may exceed it
_LAST_SKETCHED = (32, 16, 8, 5, 4, 3)
_MAX_CURVE_STEPS = 256
# The others are large, or differ from one machine to the next.
_STEP_FIELDS = {
    *("step", "job_step", "loss", "backwards", "loss_of", "losses", "cleared", "grad_norm"),
    *("clipped", "partial_norm", "lr", "lrs", "optimizers", "overflow", "scale"),
}
_SKETCHED_FIELDS = {
    *("weight_sketches", "gradient_sketches", "prior_sketches", "no_gradients", "constant"),
    *("partial_gradients", "samples", "labels", "random", "autocast", "compute_dtypes", "kinks"),
}
_STATE_FIELDS = {"state_sketches", "buffer_sketches", "sketched_buffers"}

Records = NDArray[np.float32]


def numbers_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Any text might be a path or a host."""

    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) or (
            type(value) is list and all(map(is_number, value))
        )

    return {key: value for key, value in flatten(settings) if is_number(value) and "/" not in key}


def map_sketches(event: Event, change: Callable[[str, str], str]) -> None:
    """Replace each field of packed sketches. `change` gets a name for the field, and its value."""
    if isinstance(event, OutputsEvent):
        event.sketches = change("outputs", event.sketches)
    elif isinstance(event, StepEvent):
        event.weight_sketches = event.weight_sketches and change("weights", event.weight_sketches)
        event.prior_sketches = event.prior_sketches and change("prior", event.prior_sketches)
        event.buffer_sketches = event.buffer_sketches and change("buffers", event.buffer_sketches)
        if event.gradient_sketches:
            event.gradient_sketches = change("gradients", event.gradient_sketches)
        if state := event.state_sketches:
            event.state_sketches = {key: change(f"state.{key}", state[key]) for key in state}


def kept_events(folder: RunFolder, run: Recording) -> list[Event]:
    """Rank after rank, with as many sketched steps as are small enough."""
    ranks = sorted(filter(None, (_of_rank(log, run) for log in folder.logs())), key=_rank)
    _join_shards(ranks, run)
    everything = [event for rank in ranks for event in rank]
    for last in _LAST_SKETCHED:
        kept = list(_thinned(everything, last, _SKETCHED_FIELDS | _STATE_FIELDS))
        if _sketch_bytes(kept) <= _MAX_SKETCH_BYTES:
            return kept
    return list(_thinned(everything, _LAST_SKETCHED[-1], _SKETCHED_FIELDS))


def _rank(own: list[Event]) -> int:
    return (own[0].rank or 0) if isinstance(own[0], ProcessEvent) else 0


def _of_rank(log: LogFile, run: Recording) -> list[Event]:
    logged = all_events(log)
    writer = next(logged, None)
    if not isinstance(writer, ProcessEvent) or writer.role != "rank":
        return []
    kept: list[Event] = [
        ProcessEvent(
            format=events.FORMAT,
            role="rank",
            rank=writer.rank,
            world_size=writer.world_size,
            python=writer.python,
            torch=writer.torch,
        )
    ]
    rank, step = run.ranks[writer.rank or 0], 0
    for event in logged:
        match event:
            case StepEvent() if (step := event.step) <= _MAX_CURVE_STEPS:
                kept.append(event)
            case StepEvent():  # of the rest only the last is kept, and that has been read
                is_its_log = rank.writer == writer
                return [*kept, rank.last_event] if rank.last_event and is_its_log else kept
            case events.ParametersEvent() if step < _LAST_SKETCHED[0]:
                event.gpus = ()
                kept.append(event)
            case events.SettingsEvent() if step < _LAST_SKETCHED[0]:
                event.groups = list(map(numbers_of, event.groups))
                kept.append(event)
            case OutputsEvent():
                kept.append(event)
    return kept


def _thinned(everything: list[Event], last: int, sketched_fields: set[str]) -> Iterator[Event]:
    for event in everything:
        if isinstance(event, StepEvent):
            fields = _STEP_FIELDS | sketched_fields if event.step <= last else _STEP_FIELDS
            yield type(event)(**{k: v for k, v in vars(event).items() if k in fields})
        elif not isinstance(event, OutputsEvent) or event.step <= last:
            event = copy.copy(event)
            event.time = 0.0
            yield event


def _sketch_bytes(kept: list[Event]) -> int:
    """Replicas' sketches are stored once, and zeros take no room."""
    distinct: dict[str, str] = {}
    for event in kept:
        map_sketches(event, lambda _, packed: distinct.setdefault(packed, packed))
    return sum(4 * int(np.count_nonzero(_records(packed)[:, 1:])) for packed in distinct)


def _records(packed: str) -> Records:
    return unpack(packed, "<f4").reshape(-1, RECORD)


def _join_shards(ranks: list[list[Event]], run: Recording) -> None:
    """Move the sketch of each DTensor or flat partition to its first shard, and zero the others.

    Sketches are linear, so a comparison gets the same whole, and the size does not grow with ranks.
    """
    arrays: dict[tuple[int, str], dict[int, Records]] = {}  # by step and field, then by rank

    def each_field(change: Callable[[int, int, str, str], str]) -> None:
        for own in ranks:
            for event in own:
                if isinstance(event, StepEvent):
                    map_sketches(event, partial(change, _rank(own), event.step))

    def take(rank: int, step: int, name: str, packed: str) -> str:
        arrays.setdefault((step, name), {})[rank] = _records(packed).copy()
        return packed

    each_field(take)
    wholes = [one for one in shards_of(run, [0]) if len(one.ranks) > 1]
    for (step, name), by_rank in arrays.items():
        if name == "buffers" or step > _LAST_SKETCHED[0]:  # buffers have positions of their own
            continue
        found: dict[tuple[int, str, str], tuple[Parameter, Records]] = {}
        for rank, records in by_rank.items():
            table = run.ranks[rank].sketched[step].table
            for row, record in zip(table.at(records[:, 0].astype(int)), records, strict=False):
                found[rank, row.model, row.name] = row, record
        for whole in wholes:
            keys = [(rank, whole.row.model, whole.row.name) for rank in whole.ranks]
            if shards := [found[key] for key in keys if key in found]:
                _join(shards, whole.row.shape)
    each_field(lambda rank, step, name, _: base64.b64encode(arrays[step, name][rank].data).decode())


def _join(shards: list[tuple[Parameter, Records]], shape: tuple[int, ...]) -> None:
    parts: list[Sketch] = []
    for row, record in shards:
        own = matrix_shape(row.shape if row.whole_shape is None else shape)
        part = Sketch.from_records(own, record[1:], np.array(True))
        if row.whole_shape is None:  # a flat range is sketched in its place
            place = tuple(corner(row, shape))
            if None in place or (not parts and place != (0, 0)):
                return
            part = part.placed(matrix_shape(shape), *place)
        parts.append(part)
    whole = joined(parts)
    for _, record in shards:
        record[1:] = 0
    first = shards[0][1]
    first[1:3] = np.sqrt(whole.squares), whole.values[SUM].real
    first[3:] = whole.values[:SUM].view(np.float64)
