"""Log segments: what a node ships at once. Each chunk names its offset, so a repeat is harmless."""

import gzip
import io
import json
import math
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tracker.exporters.archive import MEMBER
from tracker.logs.folder import RunFolder
from tracker.logs.trials import later_trials, open_trial, trial_of
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.log import SUFFIX
from tracker.runners.probe.trials.sweep import LABEL

MAX_BYTES = 8 << 20
BUNDLE = 64  # segments that are later stored as one file
_TRIALS = "trials"


class MissingBytes(OSError):
    """A file lacks what should come before a chunk."""


@dataclass(frozen=True)
class Chunk:
    file: str  # relative to the run's folder, or to `trials/<label>/` for a later trial's
    offset: int
    content: bytes
    removed: bool = False  # a saved file's later copy has replaced it


def _split(file: str) -> tuple[str | None, str]:
    """The label of the later trial that a chunk's file is in, if any, and its name there."""
    parts = str(file).split("/", 2)
    if len(parts) == 3 and parts[0] == _TRIALS and LABEL.fullmatch(parts[1]):
        return parts[1], parts[2]
    return None, file


def _is_copy(file: str) -> bool:
    """Of a saved file."""
    return file.endswith(f".{media_files.SAVED}") and "-" in file.rpartition("/")[2]


def segment_name(run_id: str, node: str, number: int) -> str:
    return f"runs/{run_id}/parcels/{node}/{number}.gz"


def bundle_name(run_id: str, node: str, number: int) -> str:
    """Of the bundle that holds this segment."""
    first = number - number % BUNDLE
    return f"runs/{run_id}/parcels/{node}/{first}-{first + BUNDLE - 1}.gz"


def pack(chunks: Iterable[Chunk]) -> bytes:
    parts = []
    for chunk in chunks:
        label = {"file": chunk.file, "offset": chunk.offset, "bytes": len(chunk.content)}
        label |= {"removed": True} if chunk.removed else {}
        parts += [json.dumps(label).encode(), b"\n", chunk.content]
    return gzip.compress(b"".join(parts), 1, mtime=0)


def unpack(segment: bytes) -> list[Chunk]:
    """Raises OSError for one that is damaged, or not yet visible in full."""
    chunks = []
    try:
        stream = io.BytesIO(gzip.decompress(segment))
        while line := stream.readline():
            label = json.loads(line)
            if not MEMBER.fullmatch(f"runs/id/{_split(label['file'])[1]}") or label["offset"] < 0:
                raise ValueError(label["file"])
            content = stream.read(label["bytes"])
            chunks.append(Chunk(label["file"], int(label["offset"]), content, "removed" in label))
    except (EOFError, zlib.error, gzip.BadGzipFile, ValueError, KeyError, TypeError):
        chunks = []
    if not chunks:
        raise OSError("a segment is damaged or incomplete")
    return chunks


class SpoolReader:
    """Cuts what is new in a spool into chunks."""

    def __init__(self, spool: RunFolder) -> None:
        self._spool = spool
        self._taken: dict[str, int] = {}
        self._due: dict[str, tuple[Path, int]] = {}
        self._whole: set[str] = set()  # the media that is due to its end
        self._replaced: list[str] = []
        self._room = math.inf

    def scan(self, media_bytes: float = math.inf) -> None:
        """Media past `media_bytes` waits for a later scan, so that it holds back no heartbeat."""
        self._room, self._replaced = media_bytes, []
        self._scan_folder(self._spool, "")
        for label, folder in later_trials(self._spool).items():
            self._scan_folder(folder, f"{_TRIALS}/{label}/")

    def _scan_folder(self, folder: RunFolder, prefix: str) -> None:
        """The supervisor's log is measured first and taken last: its heartbeats cover the rest."""
        first = [log for log in folder.logs() if log.name.startswith("supervisor-")]
        logs = [log for log in folder.logs() if not log.name.startswith("supervisor-")]
        media = {f"{prefix}media/{file.name}": file for file in folder.path.glob("media/*")}
        for name, file in media.items():
            is_new = self._room and name not in self._whole
            if is_new and media_files.NAME.fullmatch(name.removeprefix(prefix)):
                with suppress(FileNotFoundError):  # a saved file's later copy has replaced it
                    self._add_media(name, file, file.stat().st_size)
        # Such copies share all before the last dash. One goes only after its successor has come.
        stems = {name.rpartition("-")[0] for name in self._whole & media.keys() if _is_copy(name)}
        gone = filter(_is_copy, self._taken.keys() - media.keys())
        self._replaced += [name for name in gone if name.rpartition("-")[0] in stems]
        for log in (*logs, *first):
            self._due.pop(prefix + log.name + SUFFIX, None)
            self._due[prefix + log.name + SUFFIX] = log.path, log.size

    def _add_media(self, name: str, file: Path, size: int) -> None:
        _, start = self._due.get(name, (file, 0))
        end = int(min(size, start + self._room))
        self._due[name], self._room = (file, end), self._room - (end - start)
        if end == size:
            self._whole.add(name)

    def take(self) -> list[Chunk]:
        """The next chunks, up to the last `scan`. Empty once there are no more."""
        chunks, room = [], MAX_BYTES
        for name, (path, size) in self._due.items():
            offset = self._taken.get(name, 0)
            is_empty_media = not size and name in self._whole and name not in self._taken
            if room and (offset < size or is_empty_media):
                content = b""  # if it has been deleted, its writer begins another
                with suppress(FileNotFoundError), path.open("rb") as file:
                    file.seek(offset)
                    content = file.read(min(room, size - offset))
                chunks += [Chunk(name, offset, content)] if content or is_empty_media else []
                room -= len(content)
        return chunks or [Chunk(name, 0, b"", removed=True) for name in self._replaced]

    def confirm(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._taken[chunk.file] = chunk.offset + len(chunk.content)
            if chunk.removed:
                del self._taken[chunk.file], self._due[chunk.file]
                self._whole.discard(chunk.file)
                self._replaced.remove(chunk.file)


def write_chunk(chunk: Chunk, folder: RunFolder) -> None:
    """It writes at the chunk's own offset, so several hosts may fill one shared folder."""
    label, name = _split(chunk.file)
    if label is not None:
        if trial_of(folder, label).was_deleted():
            return
        folder = open_trial(folder, label)
    path = folder.path / name
    if chunk.removed:
        if _is_copy(name):
            path.unlink(missing_ok=True)
        return
    end = chunk.offset + len(chunk.content)
    if not path.exists():
        folder.mark_changed()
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
        if size < chunk.offset:
            raise MissingBytes(f"{path} is shorter than it was")
        file.write(chunk.content[size - chunk.offset :])


class SpoolCopier:
    """Copies a spool straight into its run's folder."""

    def __init__(self, spool: RunFolder, folder: RunFolder) -> None:
        self._spool, self._folder, self._reader = spool, folder, SpoolReader(spool)

    def catch_up(self) -> None:
        try:
            self._copy()
        except MissingBytes:  # a log was deleted there, and the spool still has all of it
            self._reader = SpoolReader(self._spool)
            self._copy()

    def _copy(self) -> None:
        self._reader.scan()
        while chunks := self._reader.take():
            for chunk in chunks:
                write_chunk(chunk, self._folder)
            self._reader.confirm(chunks)
