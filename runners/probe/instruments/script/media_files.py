"""The files in a run's `media/`. They are named for their content, so no key becomes a path."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ... import limits

# By suffix: how such a file begins.
_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "wav": rb"RIFF....WAVE",
    "mp3": rb"ID3|\xff[\xe0-\xff]",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp4": rb"....ftyp",
    "webm": rb"\x1aE\xdf\xa3",
}
FIGURE, SAVED = "json", "bin"
SUFFIXES = (*_SIGNATURES, FIGURE, SAVED)
# No such file is a program or a module, whatever it holds, and none lies outside its run.
NAME = re.compile(rf"media/[A-Za-z0-9_][A-Za-z0-9_.+=@-]{{0,199}}\.(?:{'|'.join(SUFFIXES)})")


def suffix_of(content: bytes) -> str:
    """Of an image, a sound or a video that a browser can show."""
    for suffix, signature in _SIGNATURES.items():
        if re.match(signature, content, re.DOTALL):
            return suffix
    raise ValueError(f"its format is none of {', '.join(_SIGNATURES)}")


def check_size(size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ValueError(f"it is over the limit of {limits.FILE_BYTES >> 20} MiB")


def read(path: str | os.PathLike[str]) -> bytes:
    if not os.path.isfile(path):  # a pipe would never end
        raise ValueError(f"{os.fspath(path)} is not a file")
    check_size(os.path.getsize(path))
    return Path(path).read_bytes()


def name_for(content: bytes, suffix: str) -> str:
    return f"media/{hashlib.sha256(content).hexdigest()[:24]}.{suffix}"


def store(run_folder: Path, content: bytes, suffix: str) -> str:
    """Returns its path, relative to the run's folder."""
    check_size(len(content))
    name = name_for(content, suffix)
    write(run_folder / name, [content])
    return name


def write(path: Path, blocks: Iterable[bytes]) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{os.urandom(8).hex()}")
    draft.parent.mkdir(exist_ok=True)
    try:
        with draft.open("wb") as file:
            file.writelines(blocks)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
