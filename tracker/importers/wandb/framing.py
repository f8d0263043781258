"""The records of a `.wandb` file: LevelDB's log format, behind a header of W&B's.

The file is cut into blocks, and a record into chunks that each lie within a block.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import limits

SIGNATURE = b":W&B\xe1\xbe"
_HEADER = SIGNATURE + b"\0"  # with the format's version
_BLOCK = 32 << 10
_CHUNK = struct.Struct("<IHB")  # its checksum, length and kind
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_SEEDS = [zlib.crc32(bytes([kind])) for kind in range(256)]  # the checksum covers the kind too


class Records:
    """A killed or running job's file may end anywhere. Any other fault refuses it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_torn = False

    def __iter__(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            self._check_header(file.read(len(_HEADER)))
            file.seek(0)
            yield from self._records(file)

    def _check_header(self, header: bytes) -> None:
        if _HEADER.startswith(header):
            self.is_torn = header != _HEADER
        elif header.startswith(SIGNATURE):
            raise UsageError(f"{self._path} has version {header[-1]} of W&B's format, not 0.")
        else:
            raise UsageError(f"{self._path} is not a W&B run file: it has the wrong header.")

    def _records(self, file: BinaryIO) -> Iterator[bytes]:
        begun: bytearray | None = None
        base, at = 0, len(_HEADER)
        while block := file.read(_BLOCK):
            while at + _CHUNK.size <= len(block):
                checksum, length, kind = _CHUNK.unpack_from(block, at)
                data = block[at + _CHUNK.size : at + _CHUNK.size + length]
                if len(data) < length or zlib.crc32(data, _SEEDS[kind]) != checksum:
                    if not _is_unfinished(block, at, file):
                        raise self._damaged(base + at)
                    self.is_torn = True
                    return
                if kind not in ((_WHOLE, _FIRST) if begun is None else (_MIDDLE, _LAST)):
                    raise self._damaged(base + at)
                if kind == _WHOLE:
                    yield data
                else:
                    begun = begun or bytearray()
                    begun += data
                    if len(begun) > limits.RECORD_BYTES:
                        size = phrases.size(limits.RECORD_BYTES)
                        raise UsageError(f"{self._path} has a record of over {size}.")
                    if kind == _LAST:
                        yield bytes(begun)
                        begun = None
                at += _CHUNK.size + length
            if len(block) < _BLOCK:  # reading on would find what a live job has added since
                self.is_torn |= any(block[at:])
                break
            base, at = base + _BLOCK, 0
        self.is_torn |= begun is not None

    def _damaged(self, position: int) -> UsageError:
        return UsageError(f"{self._path} is damaged at byte {position:,}.")


def _is_unfinished(block: bytes, at: int, file: BinaryIO) -> bool:
    """Whether the file just stops at this chunk. A changed length can look the same at first."""
    checksum, length, kind = _CHUNK.unpack_from(block, at)
    end = at + _CHUNK.size + length
    if not any(block[at:]):  # a machine that lost power may leave zeros for what it had to write
        return not any(rest.strip(b"\0") for rest in iter(lambda: file.read(1 << 20), b""))
    if not (len(block) < end <= _BLOCK and _WHOLE <= kind <= _LAST):
        return False
    is_complete = zlib.crc32(block[at + _CHUNK.size :], _SEEDS[kind]) == checksum
    later = range(at + _CHUNK.size, len(block) - _CHUNK.size)
    return not is_complete and not any(_is_chunk(block, start) for start in later)


def _is_chunk(block: bytes, at: int) -> bool:
    checksum, length, kind = _CHUNK.unpack_from(block, at)
    start = at + _CHUNK.size
    is_likely = _WHOLE <= kind <= _LAST and 0 < length <= len(block) - start
    return is_likely and zlib.crc32(block[start : start + length], _SEEDS[kind]) == checksum
