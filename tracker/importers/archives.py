"""Imports an archive, which may come from anyone: all of it is checked before any of it lands."""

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
from tracker.exporters.archive import FORMAT, IMAGE, MANIFEST, MEMBER, chunks, over_limit
from tracker.importers import limits
from tracker.importers.limits import size
from tracker.importers.source_run import MAX_TIME, ImportContext
from tracker.importers.transaction import ImportedRun, Transaction
from tracker.logs.decoder import InvalidEvent, decode, is_whole, salvaged
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import NewerFormat, writer_of
from tracker.runners.probe import events

_MAX_DEPTH = limits.NESTING + 4  # an event may put a few levels of its own around a config
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)


class _Refusal(Exception):
    """Why an archive is not imported."""


def import_archive(
    path: Path,
    target: Transaction,
    context: ImportContext,
    source: str = "",
    only: str | None = None,
) -> Iterator[ImportedRun]:
    """`source` is where a fetched archive came from, and `only` the one run that it must hold."""
    source = source or str(path)
    with target.scratch() as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                runs = _unpack(archive, scratch, context)
            if only and [run.id for run in runs] != [only]:
                raise _Refusal(f"does not hold run {only} alone.")
            names = [_validate(run) for run in runs]
            for run in runs:
                _keep_what_is_new(run, target.data.run(run.id))
        except _Refusal as error:
            raise UsageError(f"{source} {error}") from error
        except _DAMAGE as error:
            raise UsageError(f"{source} is damaged or cut short: {error}.") from error
        for draft, name in zip(runs, names, strict=True):
            run = target.data.run(draft.id)
            new, logs, before = not run.path.exists(), draft.logs(), run.logs()
            target.commit(draft)
            for old in before:
                if old.is_compressed and any(log.name == old.name for log in logs):
                    old.path.unlink()
            yield ImportedRun(run.id, name, new, bool(logs), len(logs), unit="log")


def _unpack(archive: zipfile.ZipFile, scratch: Path, context: ImportContext) -> list[RunFolder]:
    modified = _manifest(archive)
    members = _members(archive, context)
    total = sum(member.file_size for member in members)
    if excess := over_limit(members):
        raise _Refusal(excess)
    if total > (free := shutil.disk_usage(scratch).free):
        raise _Refusal(f"unpacks to {size(total)}, and the data folder has {size(free)} free.")
    for member in members:
        # Written as a plain file whatever its entry says, so nothing becomes a link or a program.
        path = scratch / member.filename
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _copy(archive, member, path)
        except FileExistsError as error:
            raise _Refusal(f"holds two things at {member.filename}.") from error
        when = modified.get(member.filename)
        if isinstance(when, int | float) and 0 < when < MAX_TIME:
            os.utime(path, (when, when))
        context.advance(member.compress_size)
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


def _members(archive: zipfile.ZipFile, context: ImportContext) -> list[zipfile.ZipInfo]:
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
        context.note(f"left out {phrases.listed(others)}; only logs and images are imported.")
    return members


def _opened(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile unpacks the other methods without a bound on memory.
    is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if not is_bounded or member.flag_bits & 1:
        raise _Refusal(f"holds {member.filename} encrypted, or packed other than by deflate.")
    if member.header_offset < 0:
        raise zipfile.BadZipFile(f"{member.filename} is misplaced")
    return archive.open(member)


def _copy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
    is_log, line = path.suffix != ".png", 0
    with _opened(archive, member) as source, path.open("xb") as file:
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


def _validate(run: RunFolder) -> str:
    """Read the whole run here, where a log that cannot be read spoils nothing. Returns its name."""
    from tracker.monitor import Assessor  # slow to import, and no other source needs it

    if run.id == "latest":
        raise _Refusal("holds a run with the id `latest`, which would stand for your newest run.")
    unpacked = set(run.path.iterdir())
    try:
        for log in run.logs():
            _validate_log(log, run)
        name = Assessor().assess(run, afresh=True).description.name
    except NewerFormat as error:
        raise _Refusal("holds logs of a newer tracker. Upgrade tracker.") from error
    except InvalidEvent as error:
        raise _Refusal(f"holds a bad event in run {run.id}: {error}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise _Refusal(f"holds events in run {run.id} that tracker does not write.") from error
    for cached in set(run.path.iterdir()) - unpacked:
        cached.unlink()
    return name


def _validate_log(log: LogFile, run: RunFolder) -> None:
    """A damaged line is let by, as in any log. A whole one that is invalid was written so."""
    writer_of(log)  # raises for a newer format, whose events may be anything
    with log.open() as file:
        for line in (line.removesuffix(b"\n") for line in file):
            for event in [decode(line)] if is_whole(line) else salvaged(line):
                _check_limits(event, run)


def _check_limits(event: events.Event, run: RunFolder) -> None:
    for field, value, least, most in _bounded_fields(event):
        if value is not None and not least <= value <= most:
            raise InvalidEvent(f"`{field}` of `{event.TYPE}` is out of range")
    free_form: list[object] = []
    match event:
        case events.UpdateEvent():
            free_form = [event.config, event.summary, event.provenance]
        case events.SettingsEvent():
            free_form = [event.groups]
        case events.FindingEvent():
            free_form = [event.finding]
        case events.MediaEvent(file=str(file)) if not IMAGE.fullmatch(file):
            raise _Refusal(f"names an image outside run {run.id}: {file}.")
    if _is_too_deep(free_form, _MAX_DEPTH):
        raise InvalidEvent(f"`{event.TYPE}` is nested over {limits.NESTING} levels deep")


def _bounded_fields(event: events.Event) -> Iterator[tuple[str, float | None, float, float]]:
    """The numbers that size a table or must fit a column: each one's name, value and range."""
    yield "time", event.time, 0, MAX_TIME
    match event:
        case events.ProcessEvent():
            yield "attempt", event.attempt, 0, limits.RANKS
            yield "rank", event.rank, 0, limits.RANKS
            yield "nodes", event.nodes, 0, limits.RANKS
            yield "world_size", event.world_size, 1, limits.RANKS
            yield "pid", event.pid, 0, 2**31 - 1
        case events.StepEvent():
            yield "step", event.step, 0, 2**63 - 1
        case events.EndedEvent() | events.ExitEvent() | events.ReapedEvent():
            yield "code", event.code, -(2**63), 2**63


def _is_too_deep(value: object, room: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not room or any(_is_too_deep(item, room - 1) for item in items)


def _keep_what_is_new(draft: RunFolder, run: RunFolder) -> None:
    """Logs only ever grow, so of two versions of one the longer holds the shorter."""
    known = {log.name: log for log in run.logs()}
    ours, theirs = ({log.name for log in one.logs() if not log.is_edit} for one in (run, draft))
    if ours and theirs and ours.isdisjoint(theirs):
        raise _Refusal(
            f"holds a different run with the id {run.id}. To take it, run "
            f"`tracker delete {run.id}`, or import it into another TRACKER_DIR."
        )
    for log in draft.logs():
        if (old := known.get(log.name)) is None:
            continue
        if not _start_alike(log, old):
            raise _Refusal(
                f"holds another version of run {run.id}. To take it, run `tracker delete {run.id}`."
            )
        if log.size <= old.size:
            log.path.unlink()
    for image in list(draft.path.glob("media/*.png")):
        if (run.path / image.relative_to(draft.path)).exists():
            image.unlink()


def _start_alike(one: LogFile, other: LogFile) -> bool:
    length = min(one.size, other.size)
    with one.open() as first, other.open() as second:
        return all(chunk == second.read(len(chunk)) for chunk in chunks(first, length))
