"""What the store holds of each run, and so which runs a sync has to look at."""

import hashlib
import os
import time
from dataclasses import dataclass, field, fields
from typing import Self

from tracker.errors import TrackerError
from tracker.logs.folder import LogFile, RunFolder
from tracker.store.connection import Connection

# Alembic's, oldest first. Listed here so that opening a current store need not import Alembic.
REVISIONS = ("0001", "0002")

# An ended run whose files have been still for this long changes only by getting a new log.
_SETTLES_AFTER = 60.0


class NewerStore(TrackerError):
    """A later version of tracker wrote this store."""

    def __init__(self) -> None:
        super().__init__(
            "the store in this data folder was written by a newer tracker and is left as it is. "
            "Upgrade tracker, or delete the folder `store` there to derive it again from the logs."
        )


@dataclass(frozen=True)
class Entry:
    """A row of `internal.imports`."""

    run_id: str
    signature: str = ""  # of the logs' names and sizes
    settled: int | None = None  # the folder's time, once that alone tells of a change
    status: str | None = None
    live: bool = True
    assessment: str = ""  # this and the next are digests of what is stored
    layout: str = ""
    problem: str | None = None


@dataclass(frozen=True)
class Ledger:
    revision: str | None = None
    generation: str = ""
    home: str = ""  # the views name Parquet files by absolute path
    views: str = ""  # a digest of their definitions
    entries: dict[str, Entry] = field(default_factory=dict)

    @classmethod
    def read(cls, connection: Connection) -> Self:
        [(revision,)] = connection.execute("FROM internal.alembic_version").fetchall()
        if revision not in REVISIONS:
            raise NewerStore
        if revision != REVISIONS[-1]:
            return cls(revision)
        [about] = connection.execute(
            "SELECT generation, home, views FROM internal.store"
        ).fetchall()
        columns = ", ".join(column.name for column in fields(Entry))
        rows = connection.execute(f"SELECT {columns} FROM internal.imports").fetchall()
        return cls(revision, *about, entries={row[0]: Entry(*row) for row in rows})  # type: ignore[misc]


@dataclass(frozen=True)
class Survey:
    """The run folders, set against the ledger."""

    stale: list[RunFolder] = field(default_factory=list)  # new, grown, live or unreadable
    gone: list[str] = field(default_factory=list)
    settled: dict[str, int] = field(default_factory=dict)

    @classmethod
    def take(cls, folders: list[RunFolder], ledger: Ledger) -> Self:
        survey = cls(gone=list(ledger.entries.keys() - {folder.id for folder in folders}))
        for folder in folders:
            try:
                survey._look_at(folder, ledger.entries.get(folder.id))
            except (FileNotFoundError, NotADirectoryError):
                if folder.id in ledger.entries:
                    survey.gone.append(folder.id)
            except OSError:
                survey.stale.append(folder)  # the importer reports it
        return survey

    def _look_at(self, folder: RunFolder, entry: Entry | None) -> None:
        stat = os.stat(folder.path)
        if entry and entry.settled == stat.st_mtime_ns:
            return
        logs = folder.logs()
        # A log stays empty if its writer is killed at once, and then nothing could end the run.
        if not any(log.size for log in logs):
            if entry:
                self.gone.append(folder.id)
        elif not entry or entry.live or entry.signature != signature(logs):
            self.stale.append(folder)
        elif entry.status != "lost":  # a lost run's processes may yet be heard from
            last_change = max(stat.st_mtime, *(log.modified for log in logs))
            if time.time() - last_change > _SETTLES_AFTER:
                self.settled[folder.id] = stat.st_mtime_ns


def signature(logs: list[LogFile]) -> str:
    return digest(ascii([(log.name, log.size) for log in logs]).encode())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
