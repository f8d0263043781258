"""The data set: which versions of which runs it holds, and the files of each view."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from tracker.errors import TrackerError, UsageError
from tracker.history.version import FORMAT, RECORD, RECORDS, Version, record_name
from tracker.runners.probe.masking import mask
from tracker.storage import open_team_storage
from tracker.store.parquet_views import ParquetViews

MARKER = "tracker-history.json"
_READERS = 16

T = TypeVar("T")
Listing = dict[str, list[str]]  # each run's versions, newest first


class _Format(msgspec.Struct):
    format: int


class History:
    """Files are only ever added, each under a new name, so no one needs a lock."""

    def __init__(self, address: str, warn: Callable[[str], None]) -> None:
        self.location = mask(address)  # for messages
        self.storage = open_team_storage(address)
        self.warn = warn
        self._records: dict[str, Version | None] = {}  # None for a damaged one

    def check(self) -> None:
        marker = self._read(MARKER)
        if marker is None:
            raise UsageError(f"{self.location} holds no history; `tracker publish` starts one.")
        if self._decode(marker, _Format) is None:
            raise UsageError(f"{self.storage.url(MARKER)} is damaged.")

    def start(self) -> None:
        """Make an empty place a history."""
        # In this order, since another publisher writes the marker before anything else.
        others = set(self._names("")) - {"lost+found"}
        if self._read(MARKER) is None:
            if others:
                raise UsageError(
                    f"{self.location} holds other files and no history. Give a new or empty folder."
                )
            with self._trying("write in"):
                self.storage.put(MARKER, f"{json.dumps({'format': FORMAT})}\n".encode())
        self.check()

    def listing(self) -> Listing:
        listing: Listing = {}
        for name in sorted(self._names(RECORDS), reverse=True):
            if found := RECORD.fullmatch(name):
                listing.setdefault(found["run_id"], []).append(found["version"])
        return listing

    def versions(self, run_id: str, listing: Listing) -> list[Version]:
        """Newest first. Of two runs that raced for one id, only the winner's."""
        read = (self._version(run_id, version) for version in listing.get(run_id, ()))
        found = [version for version in read if version]
        return [version for version in found if version.is_same_run(found[0].logs)]

    def newest(self) -> list[Version]:
        """Each run as it stands. Their files never change, so this is a snapshot."""

        def of(run_id: str) -> Version | None:
            return next(filter(None, (self._version(run_id, v) for v in listing[run_id])), None)

        listing = self.listing()
        with ThreadPoolExecutor(_READERS) as pool:
            return [version for version in pool.map(of, sorted(listing)) if version]

    def files(self, versions: Iterable[Version]) -> dict[str, list[str]]:
        """By view, their paths or URLs."""
        files: dict[str, list[str]] = {}
        for version in versions:
            for view, name in version.views.items():
                files.setdefault(view, []).append(self.storage.url(name))
        return files

    def views(self, versions: Iterable[Version]) -> ParquetViews:
        return ParquetViews(self.files(versions), self.storage.filesystem)

    def download(self, name: str, target: Path) -> None:
        with self._trying(f"fetch {name} from"):
            self.storage.download(name, target)

    def upload(self, version: Version, files: Iterable[Path]) -> None:
        with self._trying("write in"):
            for file in files:
                self.storage.upload(file, version.file(file.name))

    def commit(self, version: Version) -> None:
        """Show a version to readers, once all its files are in place."""
        name = record_name(version.run_id, version.version)
        text = json.dumps({"format": FORMAT, **asdict(version)}, indent=1)
        with self._trying("write in"):
            self.storage.put(name, f"{text}\n".encode())
        self._records[name] = version

    def _version(self, run_id: str, version: str) -> Version | None:
        name = record_name(run_id, version)
        if name not in self._records:
            content = self._read(name)
            if content is None:  # the run has just been removed
                return None
            record = self._decode(content, Version)
            record = record and replace(record, run_id=run_id, version=version)
            self._records[name] = record if record and record.is_complete() else None
            if self._records[name] is None:
                self.warn(f"{self.storage.url(name)} is damaged, and is left out.")
        return self._records[name]

    def _decode(self, content: bytes, type: type[T]) -> T | None:
        """None for a damaged file. A newer format is refused."""
        try:
            if (format := msgspec.json.decode(content, type=_Format).format) > FORMAT:
                raise UsageError(
                    f"{self.location} has history format {format}, and this tracker knows up to "
                    f"{FORMAT}. Upgrade tracker."
                )
            return msgspec.json.decode(content, type=type)
        except (ValueError, RecursionError):
            return None

    def _names(self, folder: str) -> list[str]:
        with self._trying("read"):
            return self.storage.names(folder)

    def _read(self, name: str) -> bytes | None:
        with self._trying("read"), contextlib.suppress(FileNotFoundError):
            return self.storage.get(name)
        return None

    @contextlib.contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except NotADirectoryError as error:
            raise UsageError(f"{self.location} is not a folder.") from error
        except OSError as error:
            reason = mask(" ".join(str(error.strerror or error).split())).rstrip(".")
            raise TrackerError(f"cannot {action} {self.location}: {reason}.") from error
