"""Writes and reads a fingerprint. docs/ci.md gives its format."""

import base64
import hashlib
import io
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracker.analysis import phrases
from tracker.analysis.assessment import Status
from tracker.analysis.description import Description
from tracker.analysis.findings import Severity
from tracker.compare.fingerprint.contents import kept_events, map_sketches, numbers_of
from tracker.compare.recording import RankLog, Recording
from tracker.errors import UsageError
from tracker.logs.arrays import unpack
from tracker.logs.decoder import decode
from tracker.logs.folder import RunFolder
from tracker.runners.probe.events import Event, ProcessEvent
from tracker.runners.probe.log import encode
from tracker.runners.probe.sketches.definition import RECORD

FORMAT = 1
SUFFIX = ".fingerprint"
MAX_BYTES = 256 << 20  # unpacked
_INDEX, _EVENTS, _SKETCHES = "tracker-fingerprint.json", "events.jsonl", "sketches.bin"
_MIN_STEPS = 3
_DAMAGED = (zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError, RuntimeError)

Words = NDArray[np.uint32]


class _Format(msgspec.Struct):
    format: int


class _Array(msgspec.Struct, array_like=True):
    records: int
    base: int | None  # the earlier array that it is stored as a difference from


class _Index(_Format):
    config: dict[str, Any]
    arrays: list[_Array]


class _Arrays:
    """The distinct fields of sketches. An event holds its field's number."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self.index: list[_Array] = []
        self.stored: list[bytes] = []
        self._weights: tuple[int, Words] | None = None

    def see(self, event: Event) -> None:
        if isinstance(event, ProcessEvent):
            self._weights = None
        map_sketches(event, self._add)

    def _add(self, name: str, packed: str) -> str:
        if packed not in self.numbers:
            number = self.numbers[packed] = len(self.index)
            words = stored = unpack(packed, "<u4")
            base = None
            if name == "weights":  # a step changes them little, so their high bits cancel
                if self._weights and len(self._weights[1]) == len(words):
                    base, stored = self._weights[0], words ^ self._weights[1]
                self._weights = number, words
            self.index.append(_Array(len(words) // RECORD, base))
            # Each byte of a float has its own statistics, so like bytes go together.
            self.stored.append(stored.view("u1").reshape(-1, 4).T.tobytes())
        return str(self.numbers[packed])


def fingerprint_of(folder: RunFolder) -> bytes:
    """The same for two runs that computed the same bits."""
    run = Recording.read(folder)
    if reason := _unfit(run):
        raise UsageError(f"run {run.name} cannot be a reference: {reason}")
    kept, arrays = kept_events(folder, run), _Arrays()
    for event in kept:
        arrays.see(event)
    members = {
        _INDEX: msgspec.json.encode(
            _Index(FORMAT, numbers_of(run.description.config), arrays.index)
        ),
        _EVENTS: b"".join(map(encode, kept)),
        _SKETCHES: b"".join(arrays.stored),
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)  # with no date
    return file.getvalue()


def _unfit(run: Recording) -> str | None:
    if run.status is not Status.FINISHED:
        return f"its status is {run.status}. Record one that finishes."
    if run.attempts > 1:
        return "it was restarted. Record one that runs through."
    if run.missing_ranks:
        return f"there is no log of {phrases.ranks(run.missing_ranks)}."
    if run.fewest_steps < _MIN_STEPS:
        return f"it took {phrases.count(run.fewest_steps, 'step')}. Train for {_MIN_STEPS} or more."
    if not run.sketched_steps >= set(range(_MIN_STEPS + 1)):
        return "its first steps have no sketches. Leave `sketches` out of TRACKER_OFF."
    if error := next((one for one in run.findings if one.severity is Severity.ERROR), None):
        return (
            f"it has the finding {error.kind}. Mend that, or record it with --silence {error.kind}."
        )
    return None


def read_fingerprint(path: Path) -> Recording:
    if not path.is_file():
        raise UsageError(f"there is no file {path}. `tracker fingerprint` writes one.")
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                index, logged = _read(archive, path)
            ranks = _ranks(logged)
        except (*_DAMAGED, LookupError, ValueError, msgspec.DecodeError) as error:
            raise UsageError(f"{path} is not a fingerprint, or is damaged.") from error
        file.seek(0)
        identity = hashlib.file_digest(file, "sha256").hexdigest()[:10]
    description = Description(name=path.name, config=index.config)
    return Recording(identity, description, ranks, 0, 1, Status.FINISHED, (), is_fingerprint=True)


def _read(archive: zipfile.ZipFile, path: Path) -> tuple[_Index, list[Event]]:
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise UsageError(f"{path} is too large for a fingerprint: over {MAX_BYTES >> 20} MiB.")
    written = archive.read(_INDEX)
    if (format := msgspec.json.decode(written, type=_Format).format) > FORMAT:
        raise UsageError(f"{path} has format {format}, which needs a newer tracker.")
    index = msgspec.json.decode(written, type=_Index)
    stored, arrays = io.BytesIO(archive.read(_SKETCHES)), list[Words]()
    for array in index.arrays:
        planes = np.frombuffer(stored.read(4 * RECORD * array.records), "u1").reshape(4, -1)
        words = planes.T.ravel().view("<u4")
        arrays.append(words if array.base is None else words ^ arrays[array.base])
    packed = [base64.b64encode(words.data).decode() for words in arrays]
    logged = list(map(decode, archive.read(_EVENTS).splitlines()))
    for event in logged:
        map_sketches(event, lambda _, number: packed[int(number)])
    return index, logged


def _ranks(logged: list[Event]) -> dict[int, RankLog]:
    ranks: list[RankLog] = []
    for event in logged:
        if isinstance(event, ProcessEvent):
            ranks.append(RankLog(event))
        else:
            ranks[-1].add(event)
    return {rank.writer.rank or 0: rank for rank in ranks}
