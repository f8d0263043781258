"""The format of a compressed log: gzip that any tool reads, and that can be read from anywhere.

Each `CHUNK` bytes of the log are one gzip member. They follow an empty member, whose comment is an
index: where each member starts and where the last one ends, in sixteen hex digits each.
"""

import contextlib
import gzip
import io
import zlib
from typing import Any, BinaryIO

CHUNK = 1 << 18
_HEADER = b"\x1f\x8b\x08\x10\0\0\0\0\0\xff"  # a member with a comment
_NO_CONTENT = b"\0\x03\0" + bytes(8)  # the comment's end, an empty block, a CRC and a length
_DIGITS = 16
_PIECE = 1 << 10


def write_chunks(source: BinaryIO, size: int, target: BinaryIO) -> None:
    """Compress the first `size` bytes of `source`."""
    starts = range(0, size, CHUNK)
    target.seek(len(_HEADER) + _DIGITS * (len(starts) + 1) + len(_NO_CONTENT))
    index = [target.tell()]
    for start in starts:
        # Most of a large log is digests, on which a higher level gains almost nothing.
        target.write(gzip.compress(source.read(min(CHUNK, size - start)), 1, mtime=0))
        index.append(target.tell())
    target.seek(0)
    target.write(_HEADER + b"".join(b"%016x" % offset for offset in index) + _NO_CONTENT)


class ChunkReader(io.RawIOBase):
    """The original bytes. Those lost to damage read as one line that fails its checksum."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size, self._position = file, size, 0
        self._number, self._chunk = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, CHUNK)
        if number != self._number:
            length = min(CHUNK, self._size - number * CHUNK)
            chunk = self._decompress(number)[:length]
            if len(chunk) < length:
                chunk = chunk.ljust(length - 1, b"\0") + b"\n"
            self._number, self._chunk = number, chunk
        data = memoryview(self._chunk)[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _decompress(self, number: int) -> bytes:
        self._file.seek(len(_HEADER) + _DIGITS * number)
        try:
            start, end = (int(self._file.read(_DIGITS), 16) for _ in range(2))
            self._file.seek(start)
        except (ValueError, OverflowError, OSError):
            return b""
        member = self._file.read(max(0, min(end - start, 2 * CHUNK)))
        try:
            return zlib.decompressobj(wbits=31).decompress(member, CHUNK)
        except zlib.error:
            return _salvage(member)


def _salvage(member: bytes) -> bytes:
    """What a damaged member still yields. Each line has a checksum of its own, so this is safe."""
    stream, parts = zlib.decompressobj(wbits=-15), []
    with contextlib.suppress(zlib.error):
        for start in range(len(_HEADER), len(member), _PIECE):
            parts.append(stream.decompress(member[start : start + _PIECE]))
    return b"".join(parts)
