"""Lets the job `import tracker` with nothing installed, from the copy beside the probe."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .imports import found_after

API = "_tracker_api"  # the copy's folder, beside the probe's
_PROBE = os.path.dirname(os.path.dirname(__file__))
_API = os.path.join(os.path.dirname(_PROBE), API)
_CODE = ("*.py", "*.pyc", "*.so")


class ApiFinder:
    """The job's own module named `tracker` is left alone, and so is this very release of ours."""

    def __init__(self) -> None:
        self._lacks: str | None = None  # while the copy is in use: why there is no more than it

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "tracker":
            return self._package(found_after(self, name, path, target))
        if self._lacks is None or not name.startswith("tracker."):
            return None
        if not any(entry.startswith(_API) for entry in path or ()):
            return None
        if name == "tracker.runners.probe":
            return _spec(name, _PROBE)
        if (spec := found_after(self, name, path, target)) is None:
            raise ModuleNotFoundError(
                f"{name} cannot be imported here. `tracker run` gives the job only the calls that "
                f"log. Reading and comparing runs takes all of tracker, and {self._lacks}. Do it "
                "outside the job, or install the release of `tracker run` for this Python.",
                name=name,
            )
        return spec

    def _package(self, found: ModuleSpec | None) -> ModuleSpec | None:
        folders = list(found.submodule_search_locations or ()) if found else []
        if found is None or (found.origin is None and not any(map(_holds_code, folders))):
            self._lacks = f"{sys.executable} does not have it"
        elif not (folders and _is_ours(folders[0])) or _is_command() or _is_same(folders[0]):
            return found
        else:  # its calls would not fit this probe
            self._lacks = f"{folders[0]} is another release"
        return _spec("tracker", _API)


def api_module(name: str) -> ModuleType | None:
    """A module of the `tracker` package. None if the job has taken that name for its own."""
    from importlib.util import find_spec

    spec = find_spec("tracker")
    folders = list(spec.submodule_search_locations or ()) if spec else []
    is_ours = folders and (folders[0] == _API or _is_ours(folders[0]))
    return importlib.import_module(f"tracker.{name}") if is_ours else None


def _spec(name: str, folder: str) -> ModuleSpec | None:
    from importlib.util import spec_from_file_location

    return spec_from_file_location(name, os.path.join(folder, "__init__.py"))


def _holds_code(folder: str) -> bool:
    """Any folder imports as a package: one of outputs, the data folder, or a checkout of ours."""
    from pathlib import Path

    if os.path.realpath(folder) == os.path.realpath(os.environ.get("TRACKER_DIR", "/")):
        return False
    return not _is_ours(folder) and any(any(Path(folder).rglob(pattern)) for pattern in _CODE)


def _is_ours(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, "runners", "probe"))


def _is_same(installed: str) -> bool:
    """By content: two checkouts have the same version number."""
    from pathlib import Path

    pairs = (Path(_API), Path(installed)), (Path(_PROBE), Path(installed, "runners", "probe"))
    with contextlib.suppress(OSError):
        return all(
            file.read_bytes() == (theirs / file.relative_to(ours)).read_bytes()
            for ours, theirs in pairs
            for file in ours.rglob("*.py")
        )
    return False


def _is_command() -> bool:
    """The job runs the `tracker` command, which needs all of its own release."""
    from ..reexec import own_arguments, python_options

    with contextlib.suppress(OSError):
        return os.path.basename(python_options(own_arguments())[1] or "") == "tracker"
    return False
