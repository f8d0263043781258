"""Moves logs from a node's spool to the storage, and from there into a run's folder."""

import contextlib
import fcntl
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tracker.errors import TrackerError
from tracker.launch.cluster import segments
from tracker.launch.cluster.membership import Heartbeat, Stage, heartbeats_folder, read_heartbeats
from tracker.launch.cluster.segments import BUNDLE, bundle_name, segment_name
from tracker.logs.compression import writer_is_gone
from tracker.logs.folder import RunFolder
from tracker.logs.mounts import SPOOL_PREFIX, new_spool
from tracker.storage import Folder, Storage

_LABEL = "label.json"  # beside a spool: where it is to be shipped
_FETCHED = "fetched.json"  # in a run's folder: how many segments of each node it holds
_MAX_FETCHES = 16  # at once
_MAX_REMOVALS = 4  # in a round
_MEDIA_A_ROUND = 32 << 20  # bytes, while the job runs


class Spool:
    """The folder on a node's own disk in which its ranks write, until all of it has been shipped.

    Whoever ships it holds a lock on its label, so that no one else does.
    """

    def __init__(self, home: Path) -> None:
        self._home, self._label = home, (home / _LABEL).open("r+")
        try:
            fcntl.flock(self._label, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise
        except OSError:  # a file system without locks
            pass
        label = json.load(self._label)
        self.address: str = label["storage"]
        self.folder = RunFolder(home / label["run"])
        self._first_heartbeat: str = label["pulse"]

    @classmethod
    def create(cls, run_id: str, storage: Storage, heartbeat: Heartbeat) -> Self:
        try:
            return cls.label(new_spool(run_id).path.parent, run_id, storage, heartbeat)
        except OSError as error:
            raise TrackerError(
                f"cannot make a spool: {error.strerror}. Set TMPDIR to a folder on a local disk."
            ) from error

    @classmethod
    def label(cls, home: Path, run_id: str, storage: Storage, heartbeat: Heartbeat) -> Self:
        """From then on `tracker sync` can ship it, should this process go."""
        label = {"run": run_id, "storage": storage.address, "pulse": heartbeat.name}
        (home / _LABEL).write_text(json.dumps(label))
        return cls(home)

    @classmethod
    def left_behind(cls) -> Iterator[Self]:
        """This user's spools on this machine that no supervisor is shipping."""
        for home in sorted(Path(tempfile.gettempdir()).glob(f"{SPOOL_PREFIX}*")):
            with contextlib.suppress(OSError, ValueError, KeyError):
                if home.lstat().st_uid == os.getuid() and any(home.glob("*/")):
                    yield cls(home)

    def ship_again(self, storage: Storage) -> None:
        """From its start, since what had arrived is not known."""
        first = Heartbeat.from_name(self._first_heartbeat)
        assert first is not None
        is_complete = all(map(writer_is_gone, self.folder.logs()))
        heartbeat = read_heartbeats(storage, self.folder.id).get(first.node, first)
        Shipper(storage, self.folder, heartbeat).ship(stage=Stage.GONE)
        if is_complete:
            self.remove()

    def remove(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)
        self.release()

    def release(self) -> None:
        self._label.close()


class Shipper:
    """A round that fails raises OSError, and the next goes on from there."""

    def __init__(self, storage: Storage, spool: RunFolder, heartbeat: Heartbeat) -> None:
        self.heartbeat = heartbeat
        self._storage, self._spool, self._reader = storage, spool, segments.SpoolReader(spool)
        # An upload that failed may still land, so its name is never used for other bytes.
        self._unsent: bytes | None = None
        self._bundle: list[bytes] = []
        self._heartbeats: list[str] = []
        self._obsolete: list[str] = []

    def ship(self, **news: Any) -> None:
        """Send all that has been written, then a heartbeat with these changes."""
        self._send_unsent()
        is_running = news.get("stage", self.heartbeat.stage) is Stage.RUNNING
        self._reader.scan(_MEDIA_A_ROUND if is_running else math.inf)
        while chunks := self._reader.take():
            self._unsent = segments.pack(chunks)
            self._reader.confirm(chunks)
            self._send_unsent()
        self.heartbeat = replace(self.heartbeat, attempts=self._attempts(), **news)
        name = f"{heartbeats_folder(self._spool.id)}/{self.heartbeat.name}"
        self._storage.put(name, b"")
        is_last = self.heartbeat.stage is Stage.GONE
        # Two are kept, since a listing can miss both of a file and its successor.
        names, kept = [*dict.fromkeys([*self._heartbeats, name])], 1 if is_last else 2
        self._obsolete[:0], self._heartbeats = names[:-kept], names[-kept:]
        for name in self._obsolete[: None if is_last else _MAX_REMOVALS]:
            self._storage.remove(name)
            self._obsolete.remove(name)

    def _send_unsent(self) -> None:
        if self._unsent is None:
            return
        run_id, node, number = self._spool.id, self.heartbeat.node, self.heartbeat.segments
        self._storage.put(segment_name(run_id, node, number), self._unsent)
        bundle = [*self._bundle, self._unsent] if number % BUNDLE else [self._unsent]
        if len(bundle) == BUNDLE:
            self._storage.put(bundle_name(run_id, node, number), b"".join(bundle))
            self._obsolete += [segment_name(run_id, node, number - n) for n in range(BUNDLE)][::-1]
        # Large segments stay as they are: the bundle would not fill.
        self._bundle = bundle if sum(map(len, bundle)) < 4 * segments.MAX_BYTES else []
        self._unsent, self.heartbeat = None, replace(self.heartbeat, segments=number + 1)

    def _attempts(self) -> int:
        names = Folder(str(self._spool.path)).names("claims")
        return max([self.heartbeat.attempts, *(int(name) + 1 for name in names if name.isdigit())])


def fetch(storage: Storage, folder: RunFolder, heartbeats: Iterable[Heartbeat]) -> bool:
    """Whether anything was new. One node's failure is raised once the others are done."""
    counts = _fetched(folder)

    def catch_up(heartbeat: Heartbeat) -> None:
        while (number := counts.get(heartbeat.node, 0)) < heartbeat.segments:
            content, count = _next_segments(storage, folder.id, heartbeat, number)
            for chunk in segments.unpack(content):
                segments.write_chunk(chunk, folder)
            counts[heartbeat.node] = count

    def catch_up_or_restart(heartbeat: Heartbeat) -> None:
        try:
            catch_up(heartbeat)
        except segments.MissingBytes:  # a log was deleted or cut short here
            counts[heartbeat.node] = 0
            catch_up(heartbeat)

    behind = [beat for beat in heartbeats if counts.get(beat.node, 0) < beat.segments]
    if not behind:
        return False
    with ThreadPoolExecutor(_MAX_FETCHES) as pool:
        results = [pool.submit(catch_up_or_restart, heartbeat) for heartbeat in behind]
    Folder(str(folder.path)).put(_FETCHED, json.dumps(counts).encode())
    for result in results:
        result.result()
    return True


def _fetched(folder: RunFolder) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        counts = json.loads((folder.path / _FETCHED).read_bytes())
        return {node: int(count) for node, count in counts.items()}
    return {}


def _next_segments(
    storage: Storage, run_id: str, heartbeat: Heartbeat, number: int
) -> tuple[bytes, int]:
    """The segment or its bundle, and the number of the first segment after it."""
    after_bundle = number - number % BUNDLE + BUNDLE
    single = segment_name(run_id, heartbeat.node, number), number + 1
    bundle = bundle_name(run_id, heartbeat.node, number), after_bundle
    # NFS remembers for a while that a name was missing, so the likelier one is asked for first.
    first, second = (bundle, single) if heartbeat.segments > after_bundle else (single, bundle)
    try:
        return storage.get(first[0]), first[1]
    except FileNotFoundError:
        return storage.get(second[0]), second[1]
