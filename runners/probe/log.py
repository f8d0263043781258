"""Writes one process's append-only log. `events` declares what it holds."""

from __future__ import annotations

import binascii
import contextlib
import functools
import json
import math
import os
import re
import socket
import sys
import time
import zlib
from array import array
from itertools import chain
from typing import Any, Callable

from . import limits
from .events import (
    FORMAT,
    BaselineEvent,
    Event,
    GapEvent,
    MetricsEvent,
    PackedMetricsEvent,
    ProcessEvent,
    StepEvent,
)
from .masking import MASKERS, masked

SUFFIX = ".jsonl"
PACKED_FROM = 64  # keys in one call. Printing a float takes many times as long as packing it.
_LONG = 1024  # characters
_STEPS = (StepEvent.TYPE, BaselineEvent.TYPE)
_LINE = b'{"crc":"%08x",%b\n'


def _make_dumps() -> Callable[[Any], str]:
    """Compact JSON that refuses NaN. `JSONEncoder` would build its C encoder anew at each call."""
    usual = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)
    try:
        make, quote = vars(json.encoder)["c_make_encoder"], json.encoder.encode_basestring_ascii
        parts = make(None, usual.default, quote, None, ":", ",", False, False, False)
        parts({}, 0)
    except (KeyError, TypeError):  # it is no public interface
        return usual.encode
    return lambda value: "".join(parts(value, 0))


_dumps = _make_dumps()


def spell_non_finite(value: Any) -> Any:
    """Replace NaN and the infinities, which JSON lacks, by strings that `float` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [spell_non_finite(item) for item in value]
    return value


class LoggedEvent(MetricsEvent):
    """Of a script's call, so it has every field, and only ints and floats as values."""


_LOGGED = LoggedEvent(values={})  # stands for any, where only the type counts


def encode(event: Event, now: float = 0.0) -> bytes:
    """The line of an event that holds no secret. `now` is for one that has no time of its own."""
    if type(event) is LoggedEvent and event.step is not None:
        when = event.time or now, event.step, event.train_step
        if line := _filled(form_of(event.source, *event.values), when, event.values):
            return line
    fields = event.added_to({"type": event.TYPE, "time": now})
    if event.TYPE in _STEPS and len(fields.get("digests", "")) >= _LONG:
        return _line_of_step(fields)
    return line_of(fields)


@functools.lru_cache(maxsize=32)
def form_of(source: str, *keys: str) -> bytes:
    """A `LoggedEvent`'s line, to be filled in: a script logs the same keys again and again."""
    origin, *names = (_dumps(text).replace("%", "%%") for text in (source, *keys))
    if len(keys) >= PACKED_FROM:
        kind, values = PackedMetricsEvent.TYPE, f'"keys":[{",".join(names)}],"values":"%b"'
    else:
        kind, values = MetricsEvent.TYPE, f'"values":{{{",".join(f"{n}:%a" for n in names)}}}'
    when = '"time":%a,"step":%d,"train_step":%d'
    return f'"type":"{kind}",{when},"source":{origin},{values}}}'.encode()


def _filled(form: bytes, when: tuple[Any, ...], values: dict[str, Any]) -> bytes | None:
    """None if a value would have to be spelled."""
    numbers = tuple(values.values())
    if len(numbers) >= PACKED_FROM:
        body = form % (*when, pack(array("d", numbers)).encode())
    elif math.isfinite(sum(numbers)):
        body = form % (when + numbers)
    else:
        return None
    return _LINE % (zlib.crc32(body), body)


def line_of(event: dict[str, Any]) -> bytes:
    body = _body(event)
    return _LINE % (zlib.crc32(body), body)


def _body(event: dict[str, Any]) -> bytes:
    try:
        text = _dumps(event)
    except ValueError:
        text = _dumps(spell_non_finite(event))
    return text[1:].encode("ascii")


def _line_of_step(fields: dict[str, Any]) -> bytes:
    """Its long texts are packed arrays, which the encoder would search for what to escape."""
    long = [name for name, value in fields.items() if type(value) is str and len(value) >= _LONG]
    packed = [(f',"{name}":"'.encode(), fields.pop(name).encode("ascii"), b'"') for name in long]
    parts, crc = [_body(fields)[:-1], *chain(*packed), b"}"], 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    start = (_LINE % (crc, b"")).rstrip()
    return b"".join([start, *parts, b"\n"])


def pack(values: array[Any]) -> str:
    """An array as little-endian base64."""
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return binascii.b2a_base64(values, newline=False).decode("ascii")


def unpack(typecode: str, text: str) -> array[Any]:
    values = array(typecode, binascii.a2b_base64(text))
    if sys.byteorder == "big":
        values.byteswap()
    return values


def warn(message: str) -> None:
    # Not `warnings` or `logging`: the job may have turned those into errors.
    with contextlib.suppress(OSError):
        os.write(2, f"tracker: {message}\n".encode(errors="replace"))


def stamp() -> float:
    # Fine enough to order two values that are logged under one key and step.
    return time.time_ns() // 1000 / 1_000_000


def host_in_name(host: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]", "_", host)


class Log:
    """A new file whose first event says who writes it.

    There is no lock, which would deadlock a signal handler or a forked child: each event is one
    `write` to a file opened for appending. Events that cannot be written are counted and dropped.
    """

    def __init__(self, folder: str | os.PathLike[str], writer: ProcessEvent) -> None:
        """`writer` is this process, unless it gives a host and a pid of its own."""
        host, pid = socket.gethostname(), os.getpid()
        self._writer = f"{writer.role}-{host_in_name(host)}-{pid}"
        self.path = self._new_path(folder)
        self._lost = 0
        self._warned = self._warned_of_size = self._is_torn = False
        self._file = self._create()
        first = ProcessEvent(format=FORMAT, role=writer.role, host=host, pid=pid)
        vars(first).update(writer.as_dict())
        self.write(first)

    def _new_path(self, folder: str | os.PathLike[str]) -> str:
        return os.path.join(folder, f"{self._writer}-{time.time_ns():x}{SUFFIX}")

    def _create(self) -> int:
        return os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)

    def write(self, event: Event) -> None:
        now, kind = stamp(), event.TYPE
        line = encode(masked(event) if kind in MASKERS else event, now)
        if len(line) > limits.RECORD_BYTES:
            line = self._leave_out(kind, now)
        self._append(event, line, now)

    def write_logged(self, form: bytes, step: int, train_step: int, values: dict[str, Any]) -> bool:
        """As `write` of a `LoggedEvent` with this `form_of`. False if only that can write it."""
        now = stamp()
        line = step is not None and _filled(form, (now, step, train_step), values)
        if not line or len(line) > limits.RECORD_BYTES:
            return False
        self._append(_LOGGED, line, now)
        return True

    def _append(self, event: Event, line: bytes, now: float) -> None:
        if self._lost:
            line = encode(GapEvent(events=self._lost), now) + line
        self._lost = 0 if self._put(line) else self._lost + 1

    def _put(self, line: bytes) -> bool:
        if self._is_torn:  # a newline ends the part of a line that a failed write left behind
            line = b"\n" + line
        try:
            self._is_torn = os.write(self._file, line) < len(line)
            if self._is_torn:
                raise OSError("the disk took only part of an event")
        except OSError as error:
            self._failed(error)
            return False
        return True

    def _failed(self, error: OSError) -> None:
        folder, reason = os.path.dirname(self.path), error.strerror or error
        self._warn(f"cannot write in {folder}: {reason}. The job goes on; its record has a gap.")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)

    def _leave_out(self, kind: str, now: float) -> bytes:
        """The `gap` that stands for an event which no reader would take."""
        if not self._warned_of_size:
            self._warned_of_size = True
            size = f"{limits.RECORD_BYTES >> 20} MiB"
            warn(f"a record ({kind}) is over the limit of {size} and is left out. The job goes on.")
        return encode(GapEvent(events=1), now)

    def close(self) -> None:
        file, self._file = self._file, -1
        with contextlib.suppress(OSError):
            os.close(file)
