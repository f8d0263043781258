"""Imports an archive, which may come from anyone: all of it is checked before any of it lands."""

import contextlib
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tracker.analysis import phrases
from tracker.errors import UsageError
from tracker.importers import limits, vetting
from tracker.importers.archive import FORMAT, IMAGE, MANIFEST, MEMBER, chunks, over_limit
from tracker.importers.records import LAST_TIME, Imported, Reading
from tracker.importers.staging import Staging
from tracker.importers.text_files import size
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import NewerFormat, all_events
from tracker.monitor import Assessor
from tracker.runners.probe.events import Event

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)


class _Refusal(Exception):
    """Why an archive is not imported."""


def import_archive(
    path: Path, staging: Staging, reading: Reading, source: str = "", only: str | None = None
) -> Iterator[Imported]:
    """`source` is where a fetched archive came from, and `only` the one run that it must hold."""
    source = source or str(path)
    with staging.scratch() as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                runs = _unpack(archive, scratch, reading)
            if only and [run.id for run in runs] != [only]:
                raise _Refusal(f"does not hold run {only} alone.")
            names = [_checked_name(run) for run in runs]
            for run in runs:
                _keep_what_is_new(run, staging.data.run(run.id))
        except _Refusal as error:
            raise UsageError(f"{source} {error}") from error
        except _DAMAGE as error:
            raise UsageError(f"{source} is damaged or cut short: {error}.") from error
        for staged, name in zip(runs, names, strict=True):
            run = staging.data.run(staged.id)
            new, logs, before = not run.path.exists(), staged.logs(), run.logs()
            staging.publish(staged)
            for old in before:
                if old.is_compressed and any(log.name == old.name for log in logs):
                    old.path.unlink()
            yield Imported(run.id, name, new, bool(logs), len(logs), unit="log")


def _unpack(archive: zipfile.ZipFile, scratch: Path, reading: Reading) -> list[RunFolder]:
    modified = _manifest(archive)
    members = _members(archive, reading)
    total = sum(member.file_size for member in members)
    if excess := over_limit(members):
        raise _Refusal(excess)
    if total > (free := shutil.disk_usage(scratch).free):
        raise _Refusal(f"unpacks to {size(total)}, and the data folder has {size(free)} free.")
    for member in members:
        # Written as a plain file whatever its entry says, so nothing becomes a link or a program.
        target = scratch / member.filename
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            _copy(archive, member, target)
        except FileExistsError as error:
            raise _Refusal(f"holds two things at {member.filename}.") from error
        when = modified.get(member.filename)
        if isinstance(when, int | float) and 0 < when < LAST_TIME:
            os.utime(target, (when, when))
        reading.advance(member.compress_size)
    runs = (RunFolder(folder) for folder in sorted((scratch / "runs").glob("*")))
    return [run for run in runs if run.logs()]


def _manifest(archive: zipfile.ZipFile) -> dict[str, object]:
    names = archive.namelist()
    if "xl/workbook.xml" in names or "content.xml" in names:
        raise _Refusal("is a spreadsheet. Save it as CSV, and import that.")
    if MANIFEST not in names:
        raise _Refusal("was not written by `tracker export`. Unpack it, and import what it holds.")
    try:
        with _opened(archive, archive.getinfo(MANIFEST)) as file:
            manifest = json.loads(file.read(4 * limits.RECORD_BYTES))
        if manifest["format"] > FORMAT:
            raise _Refusal(
                f"has archive format {manifest['format']}, and this tracker reads up to {FORMAT}. "
                "Upgrade tracker."
            )
        return dict(manifest["modified"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _Refusal(f"has a damaged {MANIFEST}.") from error


def _members(archive: zipfile.ZipFile, reading: Reading) -> list[zipfile.ZipInfo]:
    members, others = [], []
    for member in archive.infolist():
        name = member.filename
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise _Refusal(f"holds a file that lies outside its runs: {name}.")
        if MEMBER.fullmatch(name):
            members.append(member)
        elif name != MANIFEST and not member.is_dir():
            others.append(name)
    if others:
        reading.note(f"left out {phrases.listed(others)}; only logs and images are imported.")
    return members


def _opened(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile unpacks the other methods without a bound on memory.
    if (
        member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        or member.flag_bits & 1
    ):
        raise _Refusal(
            f"holds {member.filename} encrypted, or packed by a method other than deflate."
        )
    if member.header_offset < 0:
        raise zipfile.BadZipFile(f"{member.filename} is misplaced")
    return archive.open(member)


def _copy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, target: Path) -> None:
    is_log, line = target.suffix != ".png", 0
    with _opened(archive, member) as source, target.open("xb") as file:
        for chunk in chunks(source, member.file_size):
            start, newline, rest = chunk.partition(b"\n")
            line += len(start)
            if is_log and line > limits.RECORD_BYTES:
                raise _Refusal(
                    f"holds a record of over {size(limits.RECORD_BYTES)} in {member.filename}."
                )
            if newline:
                line = len(rest) - rest.rfind(b"\n") - 1
            file.write(chunk)


def _checked_name(run: RunFolder) -> str:
    """Read the whole run once here, where a log that cannot be read spoils nothing."""
    if run.id == "latest":
        raise _Refusal("holds a run with the id `latest`, which would stand for your newest run.")
    try:
        for log in run.logs():
            for event in all_events(log):
                _check_event(event, run)
        with _leaving_no_files(run):
            return Assessor().assess(run, afresh=True).description.name
    except NewerFormat as error:
        raise _Refusal("holds logs of a newer tracker. Upgrade tracker.") from error
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise _Refusal(f"holds events in run {run.id} that tracker does not write.") from error


def _check_event(event: Event, run: RunFolder) -> None:
    if field := vetting.fault(event):
        raise _Refusal(f"holds events in run {run.id} that tracker does not write: see {field}.")
    if vetting.is_too_deep(event):
        raise _Refusal(f"holds values in run {run.id} nested over {limits.NESTING} levels deep.")
    if event["type"] == "media" and "file" in event and not IMAGE.fullmatch(event["file"]):
        raise _Refusal(f"names an image outside run {run.id}: {event['file']}.")


@contextlib.contextmanager
def _leaving_no_files(run: RunFolder) -> Iterator[None]:
    before = set(run.path.iterdir())
    yield
    for path in set(run.path.iterdir()) - before:
        path.unlink()


def _keep_what_is_new(staged: RunFolder, run: RunFolder) -> None:
    """Logs only ever grow, so of two versions of one the longer holds the shorter."""
    known = {log.name: log for log in run.logs()}
    ours, theirs = ({log.name for log in one.logs() if not log.is_edit} for one in (run, staged))
    if ours and theirs and ours.isdisjoint(theirs):
        raise _Refusal(
            f"holds a different run with the id {run.id}. To take it, run "
            f"`tracker delete {run.id}`, or import it into another TRACKER_DIR."
        )
    for log in staged.logs():
        if (old := known.get(log.name)) is None:
            continue
        if not _start_alike(log, old):
            raise _Refusal(
                f"holds another version of run {run.id}. To take it, run `tracker delete {run.id}`."
            )
        if log.size <= old.size:
            log.path.unlink()
    for image in list(staged.path.glob("media/*.png")):
        if (run.path / image.relative_to(staged.path)).exists():
            image.unlink()


def _start_alike(one: LogFile, other: LogFile) -> bool:
    length = min(one.size, other.size)
    with one.open() as first, other.open() as second:
        return all(chunk == second.read(len(chunk)) for chunk in chunks(first, length))
