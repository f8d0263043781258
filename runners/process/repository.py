"""The commit and the uncommitted changes of the job's git repository.

A repository's config can name programs for git to run: hooks, a monitor, filters, diff drivers. So
git only lists files and gives their committed text. Both sides are then masked whole before they
are compared, since a hunk alone may show the middle of a private key.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..probe.events import DiffEvent, SourceFile
from ..probe.instruments.code import files
from ..probe.masking import mask
from .patches import unified

_GIT_LIMIT_S = 5
_DIFF_LIMIT_S = 2.0
_ABSENT, _LINK, _SUBMODULE = "000000", "120000", "160000"  # git's modes


class _Change(NamedTuple):
    path: str
    old_mode: str
    new_mode: str
    blob: str  # as committed


class Repository:
    def __init__(self, top: str) -> None:
        self._top, self._options = top, ["core.fsmonitor=false", f"core.hooksPath={os.devnull}"]
        for key in self._text("config", "--name-only", "--get-regexp", r"^filter\.").splitlines():
            self._options.append(f"{key}={'false' if key.endswith('.required') else ''}")
        self._commit = self._text("rev-parse", "--verify", "HEAD")
        self._changes = self._status() if self._commit else None
        listed = self._text("config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$")
        paths = (entry.partition("\n")[2] for entry in listed.split("\0"))
        self._submodules = {
            path: Repository(f"{top}/{path}")
            for path in paths
            if os.path.realpath(f"{top}/{path}").startswith(f"{os.path.realpath(top)}/")
            and os.path.exists(f"{top}/{path}/.git")
        }

    @classmethod
    def of(cls, command: Sequence[str]) -> Repository | None:
        """That of the script, or else of the working folder."""
        named = (path for path in files.named_files(command) if path.endswith(".py"))
        folders = [os.path.dirname(path) for path in named if os.path.isfile(path)]
        top = next(filter(None, map(files.repository_of, [*folders[:1], os.getcwd()])), None)
        repository = cls(top) if top else None
        return repository if repository and repository._commit else None

    def provenance(self) -> dict[str, Any]:
        facts = {
            "git_commit": self._commit,
            "git_dirty": None if self._changes is None else self._is_dirty(),
            "git_branch": self._text("symbolic-ref", "--short", "HEAD"),
            "git_remote": mask(self._text("config", "--get", "remote.origin.url")),
        }
        return {key: value for key, value in facts.items() if value not in (None, "")}

    def diff(self) -> DiffEvent:
        found: list[SourceFile] = []
        room = files.MAX_TOTAL_BYTES
        for file in self._diffs("", time.monotonic() + _DIFF_LIMIT_S):
            if len(found) == files.MAX_FILES:
                found.append(SourceFile(path=files.OTHERS, note=files.TOO_MANY))
                break
            if len(file.text or "") > room:
                file.text, file.note = None, files.NO_ROOM
            room -= len(file.text or "")
            found.append(file)
        return DiffEvent(commit=self._commit, files=found)

    def _is_dirty(self) -> bool:
        return bool(self._changes) or any(one._is_dirty() for one in self._submodules.values())

    def _status(self) -> list[_Change] | None:
        options = "--porcelain=v2 -z --untracked-files=no --no-renames --ignore-submodules=dirty"
        if (listed := self._output("status", *options.split())) is None:
            return None
        changes = []
        for line in os.fsdecode(listed).split("\0"):
            if line.startswith("1 "):
                _, _, _, old, _, new, blob, _, path = line.split(" ", 8)
                changes.append(_Change(path, old, new, blob))
            elif line.startswith("u "):  # in conflict, where HEAD's is the second of three
                _, _, _, _, old, _, new, _, blob, _, path = line.split(" ", 10)
                changes.append(_Change(path, old, new, blob))
        return changes

    def _diffs(self, prefix: str, deadline: float) -> Iterator[SourceFile]:
        if self._changes is None:
            yield SourceFile(path=prefix or ".", note="git failed, or took too long")
        changes = sorted(self._changes or (), key=lambda one: not one.path.endswith(".py"))
        filtered = self._filtered([change.path for change in changes])
        for change in changes:
            name = prefix + change.path
            if time.monotonic() > deadline:
                yield SourceFile(path=name, note="there were too many changes to read in time")
            elif change.path in filtered:  # as git-crypt's, whose working copy is the secret
                yield SourceFile(path=name, note="only a git filter could tell how it changed")
            else:
                yield from self._diff_of(name, change)
        for path, submodule in self._submodules.items():
            yield from submodule._diffs(f"{prefix}{path}/", deadline)

    def _diff_of(self, name: str, change: _Change) -> Iterator[SourceFile]:
        modes = (change.old_mode, change.new_mode)
        if _SUBMODULE in modes:
            now = self._submodules.get(change.path)
            place = f"at {now._commit[:12]}, not {change.blob[:12]}" if now else "that is gone"
            yield SourceFile(path=name, note=f"it is a submodule {place}")
        elif _LINK in modes or name.endswith(".ipynb"):
            yield SourceFile(path=name, note=f"it is a {'link' if _LINK in modes else 'notebook'}")
        elif files.holds_secrets(name):
            yield SourceFile(path=name, note=files.SECRET)
        else:
            new = files.read(f"{self._top}/{change.path}")
            old = new if new and new.refusal else self._committed(change)
            if refusal := (new and new.refusal) or (old and old.refusal):
                yield SourceFile(path=name, note=refusal)
            elif (old and old.data) != (new and new.data):
                sides = [files.source_file(name, "", one) if one else None for one in (old, new)]
                note = next((one.note for one in sides if one and one.note), None)
                text = "" if note else unified(name, *(one.text if one else None for one in sides))
                note = None if text else note or "only a secret in it has changed"
                yield SourceFile(path=name, text=text or None, note=note)

    def _committed(self, change: _Change) -> files.Content | None:
        if change.old_mode == _ABSENT:
            return None
        if int(self._text("cat-file", "-s", change.blob) or 0) > files.MAX_FILE_BYTES:
            return files.Content(refusal=files.TOO_LARGE)
        data = self._output("cat-file", "blob", change.blob)
        return (
            files.Content(refusal=files.UNREAD) if data is None else files.judged(change.path, data)
        )

    def _filtered(self, paths: list[str]) -> set[str]:
        asked = os.fsencode("".join(f"{path}\0" for path in paths))
        listed = paths and self._output("check-attr", "-z", "--stdin", "filter", given=asked)
        words = os.fsdecode(listed or b"").split("\0")
        pairs = zip(words[::3], words[2::3], strict=False)
        return {path for path, value in pairs if value not in ("unspecified", "unset")}

    def _text(self, *arguments: str) -> str:
        return os.fsdecode(self._output(*arguments) or b"").strip()

    def _output(self, *arguments: str, given: bytes = b"") -> bytes | None:
        """None if git is missing, fails or takes too long."""
        options = [word for option in self._options for word in ("-c", option)]
        # Inside a hook or a rebase, these would name another repository's files.
        others = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        variables = {name: value for name, value in os.environ.items() if name not in others}
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                ["git", "--no-optional-locks", "-C", self._top, *options, *arguments],
                input=given,
                stderr=subprocess.DEVNULL,
                env=variables | {"GIT_NO_LAZY_FETCH": "1"},
                timeout=_GIT_LIMIT_S,
            )
        return None
