"""`save`, and the files in `run.dir`: the run keeps a copy of each, which travels with it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import glob as globbing
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tracker.api import file_copies
from tracker.api.warning import warn_once
from tracker.runners.probe import limits

if TYPE_CHECKING:
    from tracker.api.recording import Recording

_POLICIES = ("now", "live", "end")
_AT_ONCE = 1 << 20  # bytes that a call copies itself. A thread takes the rest.
_MAX_HELD = 32  # open files
_POLL_S, _LOOKS_A_SECOND = 2.0, 100
# Of `run.dir`, without `save`. Copies of its checkpoints would hold up the exit and fill the disk.
_OWN_FILE_BYTES, _OWN_BYTES = 10 << 20, 100 << 20
# Each copy is shipped, and stays where it has arrived. So copies of a changing file grow rarer.
_LIVE_BYTES_A_SECOND, _LIVE_SHARE_OF_AGE = 256 << 10, 0.05


@dataclass
class _Saved:
    source: Path
    policy: str
    is_due: bool = False
    held: BinaryIO | None = None  # the script may delete the file before it has been copied
    version: tuple[int, int] | None = None  # that was last copied, or refused
    next_look: float = 0.0
    size: int = 0


class SavedFiles:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._files: dict[str, _Saved] = {}
        self._bytes = self._replaced_bytes = 0
        self._began = time.monotonic()
        self._pid = os.getpid()
        self._copying, self._closed = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        atexit.register(self.close)

    def save(self, pattern: Any, base_path: Any, policy: str, expand: bool) -> list[str]:
        if policy not in _POLICIES:
            raise ValueError(f"policy must be one of {', '.join(_POLICIES)}, not {policy!r}")
        found = dict(_matches(os.fsdecode(pattern), base_path, expand, self._recording.files))
        if not found:
            warn_once(f"save {pattern}", f"no file matches {os.fsdecode(pattern)}; none is saved.")
        room, may_hold = _AT_ONCE, _MAX_HELD - sum(bool(one.held) for one in self._files.values())
        if os.getpid() != self._pid:  # a forked child, which ends without `close`
            self._copying, policy, room = threading.Lock(), "now", sys.maxsize
        for name, source in found.items():
            if (saved := self._track(name, source, policy)) is None or policy == "end":
                continue
            with contextlib.suppress(OSError):  # the thread will say why
                size = max(source.stat().st_size, 4096)
                if size <= room and self._copying.acquire(blocking=False):
                    try:
                        room -= size
                        self._copy(name, saved)
                    finally:
                        self._copying.release()
                    continue
                if may_hold > 0:
                    may_hold, saved.held = may_hold - 1, source.open("rb")
            saved.is_due = True
        if self._thread is None and policy != "end":
            self._thread = threading.Thread(target=self._follow, name="tracker-files", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python is exiting, and `close` copies them
                self._thread.start()
        return sorted(map(str, found.values()))

    def close(self) -> None:
        """Copy what is still to be copied, with the small files of `run.dir`."""
        atexit.unregister(self.close)
        if self._closed.is_set() or os.getpid() != self._pid:
            return
        self._closed.set()
        own = self._recording.files
        if not (answers := self._recording.files_answer()):
            warn_once("stalled", f"{own} does not answer. Its files stay there, with no copy.")
        with self._copying:
            if answers:
                self._track_small_files(own)
            for name, saved in list(self._files.items()):
                if (is_own := own in saved.source.parents) and not answers:
                    continue
                if saved.is_due or ((saved.policy != "now" or is_own) and _has_changed(saved)):
                    self._copy(name, saved)
                if saved.is_due:
                    _warn(name, "it is still being written")

    def _track_small_files(self, folder: Path) -> None:
        found, room = [], _OWN_BYTES
        for path in _files_under(folder):
            with contextlib.suppress(OSError):
                found.append((path.stat().st_size, path.relative_to(folder).as_posix()))
        for size, name in sorted(found):
            # An earlier attempt's copy must not stand for a file that has grown since.
            fits = size <= min(room, _OWN_FILE_BYTES) or file_copies.stem(name) in self._copies
            if fits and name not in self._files:
                room -= size
                self._track(name, folder / name, "end")

    @functools.cached_property
    def _copies(self) -> dict[str, set[Path]]:
        """By their stem. At first those that earlier attempts have made."""
        return file_copies.copies_in(self._recording.folder)

    def _track(self, name: str, source: Path, policy: str) -> _Saved | None:
        if name not in self._files and len(self._files) >= limits.SAVED_FILES:
            warn_once("files", f"files past the limit of {limits.SAVED_FILES:,} are not saved.")
            return None
        saved = self._files.setdefault(name, _Saved(source, policy))
        saved.source, saved.policy = source, policy
        return saved

    def _follow(self) -> None:
        while True:
            for name, saved in list(self._files.items()):
                with self._copying:
                    is_watched = saved.policy == "live" and time.monotonic() >= saved.next_look
                    if self._closed.is_set():
                        return
                    if saved.is_due or (is_watched and _has_changed(saved)):
                        self._copy(name, saved)
                    elif is_watched:
                        saved.next_look = time.monotonic() + len(self._files) / _LOOKS_A_SECOND
            self._closed.wait(_POLL_S)

    def _next_look(self, size: int) -> float:
        if self._replaced_bytes + size > limits.SAVED_BYTES:
            return math.inf
        now = time.monotonic()
        return now + max(size / _LIVE_BYTES_A_SECOND, (now - self._began) * _LIVE_SHARE_OF_AGE)

    def _copy(self, name: str, saved: _Saved) -> None:
        held, saved.held, saved.is_due = saved.held, None, False
        try:
            with held or saved.source.open("rb") as file:
                size, _ = saved.version = file_copies.version_of(os.fstat(file.fileno()))
                saved.next_look = self._next_look(size)
                if (
                    size <= limits.FILE_BYTES
                    and self._bytes - saved.size + size > limits.SAVED_BYTES
                ):
                    raise ValueError(f"the run's files are over {limits.SAVED_BYTES >> 30} GiB")
                folder, copies = self._recording.folder, self._copies
                event = file_copies.copy(file, name, folder)
        except file_copies.Changed:
            saved.is_due = True
            return
        except (OSError, ValueError) as error:
            _warn(name, error)
            return
        self._recording.probe.emit(event)
        if event.masked:
            warn_once(f"masked {name}", f"the saved copy of {name} has *** in place of a secret.")
        self._replaced_bytes += saved.size
        self._bytes, saved.size = self._bytes - saved.size + size, size
        stem, copy = file_copies.stem(name), folder / event.file
        for earlier in copies.get(stem, set()) - {copy}:
            if earlier.parent == copy.parent:
                with contextlib.suppress(OSError):
                    earlier.unlink()
        copies[stem] = {copy}


def _warn(name: str, why: object) -> None:
    warn_once(f"file {name}", f"{name} cannot be saved: {why}. The job goes on.")


def _has_changed(saved: _Saved) -> bool:
    try:
        return file_copies.version_of(saved.source.stat()) != saved.version
    except OSError:  # its last copy stays; with none, the attempt to make one says why
        return saved.version is None


def _matches(pattern: str, base_path: Any, expand: bool, own: Path) -> Iterator[tuple[str, Path]]:
    """Each file, with its name in the run. As in W&B, an absolute path keeps its last folder."""
    whole = Path(os.path.abspath(pattern))
    if base_path is not None:
        base = Path(os.path.abspath(base_path))
    elif own in whole.parents:
        base = own
    else:
        is_here = not os.path.isabs(pattern) and Path.cwd() in (whole, *whole.parents)
        base = Path.cwd() if is_here else whole.parent.parent
    if base not in (whole, *whole.parents):
        raise ValueError(f"{pattern} does not lie under base_path {base}")
    paths = [whole]
    if expand and not whole.exists():
        # The working folder's own name is no pattern.
        here = "" if os.path.isabs(pattern) else globbing.escape(os.getcwd())
        found = globbing.glob(os.path.join(here, pattern), recursive=True)
        paths = sorted(Path(os.path.abspath(path)) for path in found)
    for path in paths:
        for file in [path] if path.is_file() else _files_under(path, skip=own.parents[2]):
            name = os.path.relpath(file, base).split(os.sep)
            yield "/".join(part for part in name if part != os.pardir), file


def _files_under(folder: Path, skip: Path | None = None) -> Iterator[Path]:
    """A link to a file counts as that file. One to a folder is not followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if Path(parent, name) != skip)
        yield from filter(os.path.isfile, (Path(parent, name) for name in sorted(names)))
