"""Pieces of a node's files, as they travel. Each names its place, so a repeat does no harm."""

import gzip
import io
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tracker.importers.archive import MEMBER
from tracker.logs.deleted import was_deleted
from tracker.logs.folder import RunFolder
from tracker.logs.trials import later_trials, open_trial, trial_of
from tracker.runners.probe.log import SUFFIX
from tracker.runners.probe.trials.sweep import LABEL

MOST_BYTES = 8 << 20
CRATE = 64  # parcels that are later stored as one file
_TRIALS = "trials"


class Gap(OSError):
    """A file lacks what should come before a piece."""


@dataclass(frozen=True)
class Piece:
    file: str  # relative to the run's folder, or to `trials/<label>/` for a later trial's
    offset: int
    content: bytes


def _split(file: str) -> tuple[str | None, str]:
    """The label of the later trial that a piece's file is in, if any, and its name there."""
    parts = str(file).split("/", 2)
    if len(parts) == 3 and parts[0] == _TRIALS and LABEL.fullmatch(parts[1]):
        return parts[1], parts[2]
    return None, file


def parcel_name(run_id: str, node: str, number: int) -> str:
    return f"runs/{run_id}/parcels/{node}/{number}.gz"


def crate_name(run_id: str, node: str, number: int) -> str:
    """Of the crate that holds this parcel."""
    first = number - number % CRATE
    return f"runs/{run_id}/parcels/{node}/{first}-{first + CRATE - 1}.gz"


def pack(pieces: Iterable[Piece]) -> bytes:
    parts = []
    for piece in pieces:
        label = {"file": piece.file, "offset": piece.offset, "bytes": len(piece.content)}
        parts += [json.dumps(label).encode(), b"\n", piece.content]
    return gzip.compress(b"".join(parts), 1, mtime=0)


def unpack(parcel: bytes) -> list[Piece]:
    """Raises OSError for one that is damaged, or not yet visible in full."""
    pieces = []
    try:
        stream = io.BytesIO(gzip.decompress(parcel))
        while line := stream.readline():
            label = json.loads(line)
            if not MEMBER.fullmatch(f"runs/id/{_split(label['file'])[1]}") or label["offset"] < 0:
                raise ValueError(label["file"])
            pieces.append(Piece(label["file"], int(label["offset"]), stream.read(label["bytes"])))
    except (EOFError, zlib.error, gzip.BadGzipFile, ValueError, KeyError, TypeError):
        pieces = []
    if not pieces:
        raise OSError("a parcel is damaged or incomplete")
    return pieces


class Tail:
    """Cuts what is new in a spool into pieces."""

    def __init__(self, spool: RunFolder) -> None:
        self._spool = spool
        self._taken: dict[str, int] = {}
        self._due: dict[str, tuple[Path, int]] = {}

    def look(self) -> None:
        trials = {f"{_TRIALS}/{label}/": one for label, one in later_trials(self._spool).items()}
        for prefix, folder in {"": self._spool, **trials}.items():
            self._look_in(folder, prefix)

    def _look_in(self, folder: RunFolder, prefix: str) -> None:
        """The supervisor's log is measured first and taken last, since it vouches for the rest."""
        first = [log for log in folder.logs() if log.name.startswith("supervisor-")]
        logs = [log for log in folder.logs() if not log.name.startswith("supervisor-")]
        for image in folder.path.glob("media/*.png"):
            if (name := f"{prefix}media/{image.name}") not in self._due:
                self._due[name] = image, image.stat().st_size
        for log in (*logs, *first):
            self._due.pop(prefix + log.name + SUFFIX, None)
            self._due[prefix + log.name + SUFFIX] = log.path, log.size

    def take(self) -> list[Piece]:
        """The next pieces, up to the last look. Empty once there are no more."""
        pieces, room = [], MOST_BYTES
        for name, (path, size) in self._due.items():
            offset = self._taken.get(name, 0)
            if room and offset < size:
                content = b""  # if it has been deleted, its writer begins another
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(offset)
                    content = file.read(min(room, size - offset))
                pieces += [Piece(name, offset, content)] if content else []
                room -= len(content)
        return pieces

    def confirm(self, pieces: Iterable[Piece]) -> None:
        self._taken |= {piece.file: piece.offset + len(piece.content) for piece in pieces}


def deliver(piece: Piece, folder: RunFolder) -> None:
    """It writes at the piece's own offset, so several hosts may fill one shared folder."""
    label, name = _split(piece.file)
    if label is not None:
        if was_deleted(trial_of(folder, label)):
            return
        folder = open_trial(folder, label)
    path = folder.path / name
    end = piece.offset + len(piece.content)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        for log in folder.logs():
            if log.name + SUFFIX == name and log.is_compressed:
                if log.size >= end:
                    return
                draft = path.with_name(f".{secrets.token_hex(8)}")
                with log.open() as source, draft.open("wb") as target:
                    shutil.copyfileobj(source, target)
                draft.replace(path)
                log.path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        size = file.seek(0, os.SEEK_END)
        if size < piece.offset:
            raise Gap(f"{path} is shorter than it was")
        file.write(piece.content[size - piece.offset :])


def copy_news(tail: Tail, folder: RunFolder) -> None:
    """From a spool straight into the data folder."""
    tail.look()
    while pieces := tail.take():
        for piece in pieces:
            deliver(piece, folder)
        tail.confirm(pieces)
