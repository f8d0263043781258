"""TensorBoard's event files: their framing, and the fields of their messages that we read.

TensorBoard's own reader loses everything after one damaged byte, and installing it changes which
logger Lightning gives the user's job. Importing tensorboardX's messages imports torch.
"""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from tracker.analysis import phrases
from tracker.importers import limits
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
_SILENT = ImportContext()  # for a first pass over a file that will be read again
_MAX_SEARCH = 1 << 20  # bytes after damage in which the next record is sought
_HEADER = struct.Struct("<QI")  # the record's length, and the checksum of those eight bytes


@functools.cache
def _message_classes() -> dict[str, Any]:
    return message_classes(_MESSAGES)


def parse(name: str, data: bytes) -> Any:
    """The message of that name, or None if `data` is not one."""
    try:
        return _message_classes()[name].FromString(data)
    except DecodeError:
        return None


def events(path: Path, context: ImportContext = _SILENT) -> Iterator[Any]:
    """Every intact event. A last one that is cut short is still being written."""
    damaged = searched = 0
    with path.open("rb") as file:
        while searched <= _MAX_SEARCH and len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]):
                damaged += searched == 0
                searched += 1
                file.seek(1 - _HEADER.size, 1)  # the next record may start at any byte
                continue
            searched = 0
            if length > limits.RECORD_BYTES:
                damaged += 1
                file.seek(min(length, 1 << 40) + 4, 1)  # a file system may refuse to seek further
                continue
            record, footer = file.read(length), file.read(4)
            if len(footer) < 4:
                break
            context.advance(_HEADER.size + length + 4)
            is_intact = int.from_bytes(footer, "little") == _checksum(record)
            if is_intact and (event := parse("Event", record)) is not None:
                yield event
            else:
                damaged += 1
    if damaged:
        context.note(f"{path}: left out {phrases.count(damaged, 'damaged or oversized part')}.")


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as the TFRecord format asks."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
