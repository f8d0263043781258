"""Follows a checkpoint that is written under a temporary name and then moved into place."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any, Callable

from ...builtin_wrapper import replace_builtin
from ...core import Instrument, Step
from ...events import Event, RenamedEvent
from ...hooks.like_importlib_bootstrap import surrounded

MAX_FOLLOWED = 256  # a large checkpoint is many files
MAX_ENTRIES = 4096  # of a folder that is searched
FOLDERS_ABOVE = 2  # whose renaming by another process is noticed


@dataclass
class _Save:
    path: str  # as its event has it
    step: int
    current: str  # its path now; empty once it is overwritten
    inodes: list[int]  # of the file and the folders above it
    mtime_ns: int


class Renames(Instrument):
    name = "renames"

    def attach(self) -> None:
        self._is_hooked = False
        self.on_fork()

    def on_fork(self) -> None:
        self._saves: deque[_Save] = deque(maxlen=MAX_FOLLOWED)
        self._fresh: list[_Save] = []  # not looked for since a step has passed

    on_run = on_fork

    @property
    def saves(self) -> deque[_Save]:
        """The latest, the oldest first."""
        return self._saves

    def follow(self, path: str, step: int, record: Callable[[Event], None]) -> None:
        if not self._is_hooked:  # only now: most processes save nothing
            self._is_hooked, self._record = True, record
            self._hook()
        with contextlib.suppress(OSError):  # such as a URL
            inodes = [os.stat(one).st_ino for one in _with_folders(path)]
            self._overwritten(path)
            self._saves.append(_Save(path, step, path, inodes, os.stat(path).st_mtime_ns))
            self._fresh = [*self._fresh[-MAX_FOLLOWED:], self._saves[-1]]
            self.probe.wake(self.after_update)

    def _hook(self) -> None:
        moved = functools.partial(self.probe.guard.run, self.name, self._moved)
        for name in ("rename", "replace"):
            original = getattr(os, name)
            replace_builtin(os, name, surrounded(original, after=moved))
            if original in os.supports_dir_fd:
                os.supports_dir_fd.add(getattr(os, name))
        self.probe.when_imported(self, "shutil", self._hook_shutil)

    def _hook_shutil(self, shutil: Any) -> None:
        """From one file system to another, `move` copies."""

        def moved(to: Any, src: Any, *args: Any, **kwargs: Any) -> None:
            self._moved(None, src, to)

        self.probe.wrap_plain(self, shutil, "move", after=moved)

    def _moved(self, _: Any, src: Any, dst: Any, **folders: Any) -> None:
        if any(folder is not None for folder in folders.values()):
            return
        with contextlib.suppress(OSError):  # the working directory may be gone
            old, new = (os.path.abspath(os.fsdecode(one)) for one in (src, dst))
            within = [one for one in list(self._saves) if f"{one.current}/".startswith(f"{old}/")]
            if within and old != new:
                self._overwritten(new)
                for save in within:
                    self._note(save, new + save.current[len(old) :])

    def _overwritten(self, path: str) -> None:
        for save in list(self._saves):
            if save.current == path:
                save.current = ""

    def _note(self, save: _Save, to: str) -> None:
        save.current = to
        self._record(RenamedEvent(path=save.path, to=to, step=save.step))

    def after_update(self, step: Step) -> None:
        self.probe.sleep(self.after_update)  # first, since another thread may be saving
        if self._fresh:
            self._look_for_fresh()

    def _look_for_fresh(self) -> None:
        """Another rank may have renamed the folder, or a function that was imported by name."""
        fresh, self._fresh = self._fresh, []
        for save in fresh:
            with contextlib.suppress(OSError):
                is_gone = save.current == save.path and not os.path.exists(save.path)
                if is_gone and (to := _find(save)):
                    self._note(save, to)

    on_exit = _look_for_fresh


def _with_folders(path: str) -> list[str]:
    paths = [path]
    for _ in range(FOLDERS_ABOVE):
        paths.append(os.path.dirname(paths[-1]))
    return paths


def _find(save: _Save) -> str | None:
    """Its new name, if it or a folder above it was renamed within its own folder."""
    for old, inode in zip(_with_folders(save.path), save.inodes):
        if os.path.isdir(above := os.path.dirname(old)):
            with os.scandir(above) as entries:
                same = [e.path for e in islice(entries, MAX_ENTRIES) if e.inode() == inode]
            for new in (one + save.path[len(old) :] for one in same):
                # A deleted file's inode is soon given to another.
                if os.path.exists(new) and os.stat(new).st_mtime_ns == save.mtime_ns:
                    return new
    return None
