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
from tracker.analysis.phrases import size
from tracker.errors import UsageError
from tracker.exporters.archive import FORMAT, MANIFEST, MEMBER, chunks, over_limit
from tracker.importers import limits
from tracker.importers.source_run import MAX_TIME, ImportContext
from tracker.importers.transaction import ImportedRun, Transaction
from tracker.logs.decoder import InvalidEvent, decode, is_whole, logged_fields, salvaged
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.metric_values import MetricValues
from tracker.logs.reader import NewerFormat, writer_of
from tracker.runners.probe import events
from tracker.runners.probe.instruments.script import media_files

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
            with _opened(archive, member) as source, path.open("xb") as file:
                shutil.copyfileobj(source, file)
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
        context.note(f"left out {phrases.listed(others)}; only logs and media are imported.")
    return members


def _opened(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    # zipfile unpacks the other methods without a bound on memory.
    is_bounded = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if not is_bounded or member.flag_bits & 1:
        raise _Refusal(f"holds {member.filename} encrypted, or packed other than by deflate.")
    if member.header_offset < 0:
        raise zipfile.BadZipFile(f"{member.filename} is misplaced")
    return archive.open(member)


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
        while line := file.readline(limits.RECORD_BYTES + 1):
            line = line.removesuffix(b"\n")
            if len(line) > limits.RECORD_BYTES:
                member = f"runs/{run.id}/{log.path.name}"
                raise _Refusal(f"holds a record of over {size(limits.RECORD_BYTES)} in {member}.")
            may_be_deep = line.count(b"{") + line.count(b"[") > _MAX_DEPTH
            for event in [decode(line)] if is_whole(line) else salvaged(line):
                _check_fields(event, run)
                # With the fields that this version does not know, which the store keeps too.
                if may_be_deep and _is_too_deep(logged_fields(event), _MAX_DEPTH):
                    depth = f"over {limits.NESTING} levels deep"
                    raise InvalidEvent(f"`{event.TYPE}` is nested {depth}")


def _check_fields(event: events.Event, run: RunFolder) -> None:
    """Of those that size a table, must fit a column or name a file."""
    _check_range(event, "time", event.time, 0, MAX_TIME)
    match event:
        case events.ProcessEvent():
            _check_range(event, "attempt", event.attempt, 0, limits.RANKS)
            _check_range(event, "rank", event.rank, 0, limits.RANKS)
            _check_range(event, "nodes", event.nodes, 0, limits.RANKS)
            _check_range(event, "world_size", event.world_size, 1, limits.RANKS)
            _check_range(event, "pid", event.pid, 0, 2**31 - 1)
        case events.StepEvent():
            _check_range(event, "step", event.step, 0, 2**63 - 1)
        case events.PackedMetricsEvent():
            times = MetricValues.unpack(event).times
            for time in (times.min(), times.max()):
                _check_range(event, "times", time, 0, MAX_TIME)
        case events.EndedEvent() | events.ExitEvent() | events.ReapedEvent():
            _check_range(event, "code", event.code, -(2**63), 2**63)
        case events.MediaEvent(file=str(file)) | events.FileEvent(file=file):
            if not media_files.NAME.fullmatch(file):
                raise _Refusal(f"names a file outside the media of run {run.id}: {file}.")


def _check_range(event: events.Event, field: str, value: float | None, low: int, high: int) -> None:
    if value is not None and not low <= value <= high:
        raise InvalidEvent(f"`{field}` of `{event.TYPE}` is out of range")


def _is_too_deep(value: object, room: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not room or any(_is_too_deep(item, room - 1) for item in items)


def _keep_what_is_new(draft: RunFolder, run: RunFolder) -> None:
    """Logs only ever grow, so of two versions of one the longer holds the shorter."""
    known = {log.name: log for log in run.logs()}
    ours, theirs = ({log.name for log in one.logs() if not log.is_edit} for one in (run, draft))
    advice = f"To take it, run `tracker delete {run.id}`"
    if ours and theirs and ours.isdisjoint(theirs):
        advice += ", or import it into another TRACKER_DIR"
        raise _Refusal(f"holds a different run with the id {run.id}. {advice}.")
    for log in draft.logs():
        if (old := known.get(log.name)) is None:
            continue
        with log.open() as new_file, old.open() as old_file:
            shared = chunks(new_file, min(log.size, old.size))
            if any(chunk != old_file.read(len(chunk)) for chunk in shared):
                raise _Refusal(f"holds another version of run {run.id}. {advice}.")
        if log.size <= old.size:
            log.path.unlink()
    for file in list(draft.path.glob("media/*")):
        there = run.path / "media" / file.name  # shorter, if it was exported while it was shipped
        if there.exists() and there.stat().st_size >= file.stat().st_size:
            file.unlink()
