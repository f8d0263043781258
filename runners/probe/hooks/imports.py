"""Calls back when the job has imported a module, so that the probe imports nothing early."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, cast

from .like_importlib_bootstrap import surrounded


def found_after(own: Any, name: str, path: Any, target: Any) -> ModuleSpec | None:
    """Only by the finders after `own`: another hook ahead of it may be the caller."""
    for finder in sys.meta_path[sys.meta_path.index(own) + 1 :]:
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None


class ImportWatcher:
    """A finder that finds nothing itself, and only follows the real loader."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[Any], None]]] = {}

    def when_imported(self, name: str, callback: Callable[[Any], None]) -> None:
        if name in sys.modules and name not in self._waiting:
            callback(sys.modules[name])
            return
        self._waiting.setdefault(name, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        spec = found_after(self, name, path, target)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Follower(spec, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, name: str) -> None:
        package = name.partition(".")[0]
        if package != name and package in self._waiting:  # still loading, and of no use yet
            self._waiting[package].append(lambda _: self._imported(name))
            return
        # The entry goes only now: libraries look a module up long before they import it.
        for callback in self._waiting.pop(name, ()):
            callback(sys.modules[name])


class NothingElse:
    """The finder for the probe's place on `sys.path`, which may be a folder that stalls."""

    def find_spec(self, name: str, target: Any = None) -> None:
        return None

    find_module = find_spec  # older versions of pkg_resources ask every finder for this


class _Follower:
    """Stands in for a loader until the module runs, and leaves no trace in it."""

    def __init__(self, spec: ModuleSpec, imported: Callable[[str], None]) -> None:
        self._spec, self._imported = spec, imported
        self._loader = cast(Any, spec.loader)
        self.exec_module = surrounded(self._loader.exec_module, self._restore, self._executed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _restore(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader

    def _executed(self, _: None, module: ModuleType) -> None:
        if self._spec.name in sys.modules:
            self._imported(self._spec.name)
