"""The archive: a ZIP file of runs' logs and media, with a manifest. Nothing derived is in it."""

import json
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from tracker.errors import TrackerError, UsageError
from tracker.logs.folder import LogFile, RunFolder
from tracker.runners.probe.instruments.script import media_files
from tracker.runners.probe.log import SUFFIX

FORMAT = 1
MANIFEST = "tracker-archive.json"
MAX_BYTES = 256 << 30  # unpacked
MAX_FILES = 1_000_000

# No part of a path starts with a dot, so none leads out of its run or hides in it.
PART = r"[A-Za-z0-9_][A-Za-z0-9_.+=@-]{0,199}"
MEMBER = re.compile(rf"runs/{PART}/(?:{PART}{re.escape(SUFFIX)}|{media_files.NAME.pattern})")


def write_archive(
    runs: Mapping[RunFolder, Sequence[LogFile]], path: Path, advance: Callable[[int], None]
) -> None:
    """The given logs of each run. Its media go with the job's logs, and not with edits alone."""
    # The time at which a log last grew tells whether its run is lost, and ZIP's own is too coarse.
    modified: dict[str, float] = {}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
        for run, logs in runs.items():
            for log in logs:
                name = f"runs/{run.id}/{log.name}{SUFFIX}"
                if not MEMBER.fullmatch(name):
                    raise TrackerError(f"an archive cannot hold a file named {name}.")
                modified[name] = log.modified
                with log.open() as source, archive.open(name, "w", force_zip64=True) as target:
                    for chunk in chunks(source, log.size):
                        target.write(chunk)
                        advance(len(chunk))
            has_media = not all(log.is_edit for log in logs)
            for file in sorted(run.path.glob("media/*")) if has_media else ():
                name = f"runs/{run.id}/media/{file.name}"
                if MEMBER.fullmatch(name) and file.is_file() and not file.is_symlink():
                    _add_unpacked(archive, file, name)
        if excess := over_limit(archive.infolist()):
            raise UsageError(f"the archive {excess}")
        archive.writestr(MANIFEST, json.dumps({"format": FORMAT, "modified": modified}, indent=1))


def _add_unpacked(archive: zipfile.ZipFile, file: Path, name: str) -> None:
    """A running job may have just replaced it, with a later copy of the file that it saved."""
    with (
        suppress(FileNotFoundError),
        file.open("rb") as source,
        archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as target,
    ):
        shutil.copyfileobj(source, target)


def over_limit(members: Sequence[zipfile.ZipInfo]) -> str | None:
    """Import and export both ask, so that every archive that is written can be imported."""
    total = sum(member.file_size for member in members)
    if len(members) <= MAX_FILES and total <= MAX_BYTES:
        return None
    most = f"{MAX_FILES:,} files or {MAX_BYTES >> 30} GiB"
    return f"is over the limit of {most} unpacked. Export fewer runs at a time."


def chunks(file: IO[bytes], length: int) -> Iterator[bytes]:
    """The first `length` bytes: a running job's log grows while it is read."""
    while length and (chunk := file.read(min(length, 1 << 20))):
        length -= len(chunk)
        yield chunk
