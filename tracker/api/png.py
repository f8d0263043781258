"""Writes PNG, still or animated. Pillow takes 2 to 5 times as long, and a job may not have it."""

from __future__ import annotations

import struct
import zlib
from fractions import Fraction
from typing import Any

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by channels: PNG's numbers for grey, RGB and RGBA
_MAX_DELAY_PART = 0xFFFF


def still(pixels: Any) -> bytes:
    """Of an array of bytes: height × width × channels."""
    return _file(pixels, [(b"IDAT", _compressed(pixels, 6))])


def animated(frames: Any, fps: float) -> bytes:
    """An APNG, which every browser plays as an image, again and again."""
    delay = Fraction(1 / fps).limit_denominator(_MAX_DELAY_PART // max(1, round(1 / fps) + 1))
    height, width, _ = frames[0].shape
    control = struct.pack(">IIIIHHBB", width, height, 0, 0, *delay.as_integer_ratio(), 0, 0)
    chunks = [(b"acTL", struct.pack(">II", len(frames), 0))]
    for index, frame in enumerate(frames):
        data = _compressed(frame, 1)
        # All chunks of frames are numbered in one sequence, except the first frame's data.
        chunks.append((b"fcTL", struct.pack(">I", max(0, 2 * index - 1)) + control))
        chunks.append((b"fdAT", struct.pack(">I", 2 * index) + data) if index else (b"IDAT", data))
    return _file(frames[0], chunks)


def _compressed(pixels: Any, level: int) -> bytes:
    return zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels), level)


def _file(pixels: Any, chunks: list[tuple[bytes, bytes]]) -> bytes:
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, COLOUR_TYPES[channels], 0, 0, 0)
    return SIGNATURE + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in [(b"IHDR", header), *chunks, (b"IEND", b"")]
    )
