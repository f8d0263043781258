"""TensorBoard's event files: their framing, and the fields of their messages that we read.

TensorBoard's own reader loses everything after one damaged byte, and installing it changes which
logger Lightning gives the user's job. Importing tensorboardX's messages imports torch.
"""

import functools
import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.importers import groups, limits
from tracker.importers.groups import Index, Mask, Steps
from tracker.importers.protobuf_schema import message_classes
from tracker.importers.source_run import ImportContext

# Tags are bytes: one that is not UTF-8 would otherwise cost its whole event.
_MESSAGES = {
    "Event": {
        "wall_time": (1, "double"),
        "step": (2, "int64"),
        "summary": (5, "Summary"),
        "session_log": (7, "SessionLog"),
    },
    "SessionLog": {"status": (1, "int32")},
    "Summary": {"values": (1, "*Value")},
    "Value": {
        "tag": (1, "bytes"),
        "simple_value": (2, "float"),
        "image": (4, "Image"),
        "histogram": (5, "Histogram"),
        "tensor": (8, "Tensor"),
        "metadata": (9, "Metadata"),
    },
    "Image": {"encoded": (4, "bytes")},
    "Histogram": {
        "min": (1, "double"),
        "max": (2, "double"),
        "limits": (6, "*double"),
        "counts": (7, "*double"),
    },
    "Tensor": {
        "dtype": (1, "int32"),
        "content": (4, "bytes"),
        "floats": (5, "*float"),
        "doubles": (6, "*double"),
        "ints": (7, "*int32"),
        "strings": (8, "*bytes"),
        "longs": (10, "*int64"),
        "bools": (11, "*bool"),
        "halves": (13, "*int32"),
    },
    "Metadata": {"plugin": (1, "Plugin")},
    "Plugin": {"name": (1, "bytes"), "content": (2, "bytes")},
    # The session's first field is a map of names to values, which is what a Struct is.
    "HParams": {"session": (3, ".google.protobuf.Struct")},
}
SILENT = ImportContext()  # for a first pass over a file that will be read again
_MAX_SEARCH = 1 << 20  # bytes after damage in which the next record is sought
_HEADER = struct.Struct("<QI")  # the record's length, and the checksum of those eight bytes
_FIRST_READ, _READ = 1 << 14, 1 << 22  # bytes; often only a file's start is wanted
_START = 1  # of a session
_MARK = np.float32(1.2345678e-20)  # stands in a form for the number
_MAX_FORM = 2048  # bytes
_BFLOAT16 = 14  # the upper half of a float32
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?"}
_DTYPES |= {19: "<f2", _BFLOAT16: "<u2"}


@dataclass(frozen=True)
class Batch:
    """The values of some events. Scalars that differ only in their numbers share a form."""

    opened: float  # the time of the first event
    purge_step: int | None  # a writer's, which holds for all the values before these
    forms: list[Any]  # `Value` messages, in the order in which they first occur
    is_shared: Mask  # for each form: whether its numbers are in `numbers`
    form_of: Index  # for each value, as are the rest
    steps: Steps
    times: NDArray[np.float64]
    numbers: NDArray[np.float64]


@functools.cache
def _message_classes() -> dict[str, Any]:
    return message_classes(_MESSAGES)


def parse(name: str, data: bytes) -> Any:
    """The message of that name, or None if `data` is not one."""
    try:
        return _message_classes()[name].FromString(data)
    except DecodeError:
        return None


def events(path: Path) -> Iterator[Any]:
    """Every intact event."""
    records = (record for some in _Records(path, path.stat().st_size, SILENT) for record in some)
    return (event for record in records if (event := parse("Event", record)) is not None)


def batches(path: Path, size: int, context: ImportContext = SILENT) -> Iterator[Batch]:
    """The values of every intact event in the first `size` bytes."""
    records = _Records(path, size, context)
    for some in records:
        yield from _batches(some, records)
    if records.damaged:
        left_out = phrases.count(records.damaged, "damaged or oversized part")
        context.note(f"{path}: left out {left_out}.")


class _Records:
    """Gives the intact ones, in lists. A last one that is cut short is still being written."""

    def __init__(self, path: Path, size: int, context: ImportContext) -> None:
        self._path, self._size, self._context = path, size, context
        self._searched = self.damaged = 0

    def __iter__(self) -> Iterator[list[bytes]]:
        position, usual, needed = 0, _FIRST_READ, _HEADER.size
        with self._path.open("rb") as file:
            while position + needed <= self._size and self._searched <= _MAX_SEARCH:
                file.seek(position)
                data = file.read(min(max(usual, needed), self._size - position))
                if len(data) < needed:
                    break
                records, ends, taken, needed = self._split(data)
                position, usual = position + taken, min(4 * usual, _READ)
                self._context.advance(taken)
                found = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
                is_intact = _masked(found) == _words(data, "<u4")[np.array(ends, np.intp)]
                self.damaged += len(records) - int(is_intact.sum())
                if is_intact.any():
                    yield list(itertools.compress(records, is_intact.tolist()))

    def _split(self, data: bytes) -> tuple[list[bytes], list[int], int, int]:
        """The records, where each ends, where the next starts, and the bytes that it needs."""
        records: list[bytes] = []
        ends: list[int] = []
        lengths: dict[bytes, int] = {}  # by header: most are alike, and are checked once
        at, size = 0, len(data)
        while True:
            start = at + 12
            if (length := lengths.get(header := data[at:start])) is None:
                if start > size or self._searched > _MAX_SEARCH:
                    return records, ends, at, _HEADER.size
                length, checksum = _HEADER.unpack(header)
                if checksum != _checksum(header[:8]):
                    self.damaged += self._searched == 0
                    self._searched += 1
                    at += 1  # the next record may start at any byte
                    lengths.clear()
                    continue
                self._searched = 0
                if length > limits.RECORD_BYTES:
                    self.damaged += 1
                    at = start + length + 4
                    continue
                lengths[header] = length
            if (end := start + length) + 4 > size:
                return records, ends, at, end + 4 - at
            records.append(data[start:end])
            ends.append(end)
            at = end + 4


def _batches(records: list[bytes], source: _Records) -> Iterator[Batch]:
    """One, and another after each event that starts a session."""
    scalars = _scalars(records)
    record_of = scalars.records
    is_other = np.ones(len(records), bool)
    is_other[record_of] = False
    opened = {record_of.item(0): scalars.times.item(0)} if len(record_of) else {}
    purges: list[tuple[int, int | None]] = [(0, None)]
    values, events, places = [], [], []
    for place in np.flatnonzero(is_other).tolist():
        if (event := parse("Event", records[place])) is None:
            source.damaged += 1
            continue
        opened[place] = event.wall_time
        if event.session_log.status == _START:  # what `purge_step` writes
            purges.append((place, event.step))
        for value in event.summary.values:
            values.append(value)
            events.append(event)
            places.append(place)
    forms = scalars.forms + values
    record_of = np.concatenate([record_of, np.array(places, np.intp)])
    order = np.argsort(record_of, kind="stable")
    form_of = np.concatenate([scalars.form_of, np.arange(len(scalars.forms), len(forms))])
    steps = np.concatenate([scalars.steps, np.array([event.step for event in events], np.int64)])
    times = np.concatenate([scalars.times, [event.wall_time for event in events]])
    numbers = np.concatenate([scalars.numbers, np.zeros(len(values))])
    first = next(filter(None, map(opened.get, sorted(opened))), 0.0)
    cuts = np.searchsorted(record_of[order], [place for place, _ in purges[1:]])
    for (_, purge_step), at in zip(purges, np.split(order, cuts), strict=True):
        own = groups.numbered(form_of[at])
        used = form_of[at[groups.firsts(own)]]
        chosen, is_shared = [forms[n] for n in used.tolist()], used < len(scalars.forms)
        yield Batch(first, purge_step, chosen, is_shared, own, steps[at], times[at], numbers[at])


class _Scalars(NamedTuple):
    forms: list[Any]
    records: Index  # for each scalar, as are the rest
    form_of: Index
    steps: Steps
    times: NDArray[np.float64]
    numbers: NDArray[np.float64]


def _scalars(records: list[bytes]) -> _Scalars:
    """The records that hold one float32.

    Where its number lies is only guessed here. Protobuf confirms that once for each form.
    """
    lengths = np.fromiter(map(len, records), np.intp, len(records))
    ends = lengths.cumsum()
    data = np.frombuffer(bytearray().join([*records, bytes(16)]), np.uint8)
    starts, byte = ends - lengths, functools.partial(data.take, mode="clip")
    after_time = starts + 9
    steps, after_step = _varints(data, after_time + 1)
    has_step = byte(after_time) == 0x10
    at = summary = np.where(has_step, after_step, after_time)
    for _ in ("summary", "value", "tag"):  # each is a key and a length
        length, at = _varints(data, at + 1)
    at = at + np.minimum(length, _MAX_FORM)
    is_tensor = byte(at) == 0x42
    at = np.where(is_tensor, at + byte(at + 1) - 2, at + 1)  # a tensor's last four bytes
    may_be = (byte(starts) == 0x09) & (at >= summary) & (at + 4 <= ends) & (lengths <= _MAX_FORM)
    chosen = np.flatnonzero(may_be)
    floats, at = _words(data, "<f4"), at[chosen]
    with np.errstate(invalid="ignore"):  # a signalling NaN
        numbers = floats[at].astype(float)
    floats[at] = _MARK
    form_of, spelled = _slices(data, summary[chosen], ends[chosen])
    forms = [_scalar_form(form) for form in spelled]
    is_scalar = np.array([form is not None for form in forms], bool)[form_of]
    chosen = chosen[is_scalar]
    steps, times = np.where(has_step, steps, 0)[chosen], _words(data, "<f8")[starts[chosen] + 1]
    return _Scalars(forms, chosen, form_of[is_scalar], steps, times, numbers[is_scalar])


def _varints(data: NDArray[np.uint8], at: Index) -> tuple[Steps, Index]:
    """Their values, and where they end. One of over 63 bits ends past the data."""
    values, ends = np.zeros(len(at), np.int64), at.copy()
    goes_on = np.ones(len(at), bool)
    for shift in range(0, 63, 7):
        byte = data.take(ends, mode="clip") * goes_on
        values |= (byte & 0x7F).astype(np.int64) << shift
        ends += goes_on
        if not (goes_on := byte >= 0x80).any():
            return values, ends
    return values, np.where(goes_on, len(data), ends)


def _slices(data: NDArray[np.uint8], starts: Index, ends: Index) -> tuple[Index, list[bytes]]:
    """The different ones among these slices of `data`, after which of them each is."""
    offsets = np.append(0, np.column_stack([starts, ends])).astype(np.int32)
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(data)]
    with_gaps = pyarrow.Array.from_buffers(pyarrow.binary(), len(offsets) - 1, buffers)
    codes, different = groups.codes_of(
        with_gaps.take(groups.as_arrow(np.arange(1, len(with_gaps), 2)))
    )
    return codes, different.to_pylist()


@functools.lru_cache(1 << 15)
def _scalar_form(form: bytes) -> Any:
    """The `Value`, if it is all that the event holds and has the mark for its number."""
    event = parse("Event", form)
    if event is None or [field.name for field, _ in event.ListFields()] != ["summary"]:
        return None
    values = event.summary.values
    return values[0] if len(values) == 1 and number(values[0]) == _MARK.item() else None


def number(value: Any) -> float | None:
    """The one that a `Value` holds, if it holds just one."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    return found[0] if len(found := numbers(value.tensor)) == 1 else None


def numbers(tensor: Any) -> list[float]:
    content: bytes = tensor.content
    if tensor.halves and not content:  # their bits, each in an int32
        content = np.array(tensor.halves).astype("<u2").tobytes()
    listed = tensor.floats or tensor.doubles or tensor.ints or tensor.longs or tensor.bools
    if content and tensor.dtype in _DTYPES:
        dtype = np.dtype(_DTYPES[tensor.dtype])
        array = np.frombuffer(content, dtype, len(content) // dtype.itemsize)
        if tensor.dtype == _BFLOAT16:
            array = (array.astype("<u4") << 16).view("<f4")
        listed = array.tolist()
    return [float(number) for number in listed]


def _words(data: Any, dtype: str) -> NDArray[Any]:
    """The value of this type that starts at each byte."""
    return np.ndarray((len(data) - np.dtype(dtype).itemsize + 1,), dtype, data, strides=(1,))


def _checksum(data: bytes) -> int:
    return int(_masked(google_crc32c.value(data)))


def _masked(crc: Any) -> Any:
    """CRC-32C, rotated and offset as the TFRecord format asks."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
