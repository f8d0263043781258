"""The copy that a run keeps of a saved file: as it is, but for the secrets in a text."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tracker.runners.probe.events import FileEvent
from tracker.runners.probe.instruments.code.source_masking import mask_source
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.masking import mask_printed, mask_unnamed

# Masking holds the GIL, so a block of text is small.
_TEXT_BLOCK, _BLOCK, _MAX_LINE = 1 << 18, 1 << 20, 1 << 22
_SPARE_DISK = 4  # times a file's size: its copy must not take the room of the job's next one
_NUMBERED, _MIN_VOCABULARY = re.compile(r'"([^"\s]{1,40})": ?[0-9]+,'), 2_000
_CONTROL = re.compile(rb"[\0-\x06\x0e-\x1a\x1c-\x1f]")  # but for those of a terminal
_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_BARE_MASK = re.compile(r'(?<!\\)(":\s*)(\*\*\*)(?=\s*[,}])')


class Changed(Exception):
    """The file was written to while it was copied."""


def version_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def is_text(file: BinaryIO) -> bool:
    """In any encoding that extends ASCII, or in UTF-16 with a byte-order mark."""
    start = file.read(8192)
    file.seek(0)
    if encoding := _UTF_16.get(start[:2]):
        start = start.decode(encoding, "replace").encode()
    return b"\0" not in start and len(_CONTROL.findall(start)) <= 4 + len(start) // 100


def masked_blocks(file: BinaryIO, name: str) -> Iterator[tuple[bytes, bool]]:
    """Its content with secrets masked if it is text, and whether each block held one."""
    if not is_text(file):
        yield from ((block, False) for block in iter(lambda: file.read(_BLOCK), b""))
        return
    is_vocabulary = False
    for text, encoding, rest in _texts(file):
        # To a tokenizer, `"password": 28712` is a word and its number.
        is_vocabulary = is_vocabulary or len(set(_NUMBERED.findall(text))) >= _MIN_VOCABULARY
        kept = mask_unnamed(text) if is_vocabulary else mask_source(name, text)
        if kept != text and name.endswith((".json", ".jsonl")):  # a number may have been masked
            kept = _BARE_MASK.sub(r'\1"\2"', kept)
        yield kept.encode(encoding, "surrogatepass") + rest, kept != text


def _texts(file: BinaryIO) -> Iterator[tuple[str, str, bytes]]:
    """Whole lines, the encoding that gives their bytes back, and half a character of UTF-16."""
    wide = _UTF_16.get(file.read(2))
    file.seek(0)

    def lines() -> bytes:
        block = file.read(_TEXT_BLOCK) + file.readline(_MAX_LINE)
        return block + file.read(len(block) % 2) if wide else block

    begin, end = (mark.encode(wide or "ascii") for mark in ("-----BEGIN", "-----END"))
    while block := lines():
        if block.count(begin) > block.count(end):  # a private key has many lines
            block += lines()
        if wide:
            whole = len(block) - len(block) % 2
            yield block[:whole].decode(wide, "surrogatepass"), wide, block[whole:]
            continue
        try:
            encoding, text = "utf-8", block.decode()
        except UnicodeError:
            encoding, text = "latin-1", block.decode("latin-1")
        yield text, encoding, b""


def stem(name: str) -> str:
    """How the name of each copy of this file begins."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:24]


def copies_in(run_folder: Path) -> dict[str, set[Path]]:
    """By their stem."""
    copies: dict[str, set[Path]] = {}
    with contextlib.suppress(OSError):
        for path in run_folder.glob(f"media/*-*.{media_files.SAVED}"):
            copies.setdefault(path.name.partition("-")[0], set()).add(path)
    return copies


def name_of_copy(file: BinaryIO, name: str) -> str:
    """It follows from the file's version, so that ranks which see one file make one copy."""
    version = version_of(os.fstat(file.fileno()))
    start = file.read(_BLOCK)  # a small file can be rewritten within one tick of the clock
    file.seek(0)
    digest = hashlib.sha256(repr(version).encode() + start).hexdigest()[:16]
    return f"media/{stem(name)}-{digest}.{media_files.SAVED}"


def copy(file: BinaryIO, name: str, run_folder: Path) -> FileEvent:
    status = os.fstat(file.fileno())
    media_files.check_size(status.st_size)
    event = FileEvent(name=mask_printed(name), file=name_of_copy(file, name), bytes=0)

    def blocks() -> Iterator[bytes]:
        for block, held_secret in masked_blocks(file, name):
            event.masked |= held_secret
            media_files.check_size(file.tell())
            yield block
        # What was read of a text that only grew is as good as any later version.
        size, _ = now = version_of(os.fstat(file.fileno()))
        file.seek(0)
        if now != version_of(status) and not (size > status.st_size and is_text(file)):
            raise Changed

    target = run_folder / event.file
    if not target.exists() or is_text(file):
        if shutil.disk_usage(run_folder).free < _SPARE_DISK * status.st_size:
            raise ValueError(f"the disk of {run_folder} is nearly full")
        media_files.write(target, blocks())
    event.bytes = target.stat().st_size
    return event
