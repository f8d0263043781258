"""The data set: which versions of which runs it holds, and the files of each view."""

import json
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tracker.errors import UsageError
from tracker.history.location import Location
from tracker.history.version import FORMAT, RECORD, RECORDS, NewerRecord, Version, record_name
from tracker.store.parquet_views import ParquetViews

MARKER = "tracker-history.json"
_READERS = 16

Listing = dict[str, list[str]]  # each run's versions, newest first


class History:
    """Files are only ever added, each under a new name, so no one needs a lock."""

    def __init__(self, location: Location, warn: Callable[[str], None]) -> None:
        self.location = location
        self.warn = warn
        self._read: dict[str, Version | None] = {}

    def check(self) -> None:
        marker = self.location.read(MARKER)
        if marker is None:
            raise UsageError(f"{self.location} holds no history; `tracker publish` starts one.")
        try:
            format = json.loads(marker)["format"]
            is_newer = format > FORMAT
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise UsageError(f"{self.location.url(MARKER)} is damaged.") from error
        if is_newer:
            raise self._newer(format)

    def start(self) -> None:
        """Make an empty place a history."""
        # In this order, since another publisher writes the marker before anything else.
        others = set(self.location.names()) - {"lost+found"}
        if self.location.read(MARKER) is None:
            if others:
                raise UsageError(
                    f"{self.location} holds other files and no history. Give a new or empty folder."
                )
            self._write(json.dumps({"format": FORMAT}), MARKER)
        self.check()

    def listing(self) -> Listing:
        listing: Listing = {}
        for name in reversed(self.location.names(RECORDS)):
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
                files.setdefault(view, []).append(self.location.url(name))
        return files

    def views(self, versions: Iterable[Version]) -> ParquetViews:
        bucket = None if self.location.is_folder else self.location.filesystem
        return ParquetViews(self.files(versions), bucket)

    def commit(self, version: Version) -> None:
        """Show a version to readers, once all its files are in place."""
        name = record_name(version.run_id, version.version)
        self._write(version.text(), name)
        self._read[name] = version

    def _version(self, run_id: str, version: str) -> Version | None:
        name = record_name(run_id, version)
        if name not in self._read:
            content = self.location.read(name)
            if content is None:  # the run has just been removed
                return None
            try:
                self._read[name] = Version.parse(run_id, version, content)
            except NewerRecord as newer:
                raise self._newer(newer.format) from None
            if self._read[name] is None:
                self.warn(f"{self.location.url(name)} is damaged, and is left out.")
        return self._read[name]

    def _write(self, text: str, name: str) -> None:
        with tempfile.TemporaryDirectory(prefix="tracker-") as scratch:
            draft = Path(scratch, "draft.json")
            draft.write_text(f"{text}\n")
            self.location.put(draft, name)

    def _newer(self, format: int) -> UsageError:
        return UsageError(
            f"{self.location} has history format {format}, and this tracker knows up to {FORMAT}. "
            "Upgrade tracker."
        )
