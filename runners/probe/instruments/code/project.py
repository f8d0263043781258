"""Keeps the job's own files as this process read them, and gives each its path in the project."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import time
from types import ModuleType
from typing import Any, NamedTuple

from ...events import SourceFile
from ...stacks import is_own
from . import files
from .files import Content

# What libraries generate or download, and the tools that run a job.
_OTHERS = (
    *("_tracker_probe.", "sitecustomize.", "usercustomize.", "torch.", "triton."),
    *("_remote_module_", "transformers_modules.", "datasets_modules.", "evaluate_modules."),
    *("debugpy.", "pydev", "_pydev"),
)
_EDITED = "it was saved after the process had started, so it may not be what ran"
_CLOCK_SLACK_S = 0.1
_LIBRARIES_BYTES = files.MAX_TOTAL_BYTES * 3 // 4  # an editable install leaves room for the project
_VARIABLE = re.compile(r"""env(?:iron\[|iron\.get\(|\()\s*["'](\w+)["']""")


class _Read(NamedTuple):
    role: str
    module: str
    content: Content
    is_doubtful: bool = False


class Project:
    def __init__(self, script: str | None = None, folder: str = os.sep) -> None:
        self.script = script  # if it is the user's own
        self._read: dict[str, _Read] = {}  # by absolute path, as are the next two
        self._masked: dict[str, SourceFile] = {}
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        self._folder = folder  # the working one as the job began
        self._arguments: object = None  # tells when they have changed
        self.variables: set[str] = set()  # of the environment, that its code names
        self._bytes = 0

    def importing(self, module: str, path: str) -> bool:
        """Just before Python reads a module. Whether it is the job's own."""
        self._read_arguments()
        if is_the_jobs := _is_the_jobs(module, path):
            self._add(path, "module", module)
        return is_the_jobs

    def catch_up(self) -> None:
        """Read what was loaded before the probe was, or in some other way than by `import`."""
        known = set(self._read)
        self._read_arguments()
        for name, module in sys.modules.copy().items():
            path = _variables(module).get("__file__")
            if isinstance(path, str) and _is_the_jobs(name, path):
                with contextlib.suppress(FileNotFoundError):  # the working folder has been deleted
                    if (path := os.path.abspath(path)) not in self._read:
                        self._add(path, "module", name)
                    self.script = self.script or (path if name == "__main__" else None)
        since = _process_start() + _CLOCK_SLACK_S
        for path in self._read.keys() - known:
            is_later = since < self._read[path].content.modified <= time.time()
            self._read[path] = self._read[path]._replace(is_doubtful=is_later)

    def read_notebook(self) -> None:
        """The cells that have been run, which IPython keeps in `In`."""
        cells = _variables(sys.modules.get("__main__")).get("In")
        if "IPython" in sys.modules and isinstance(cells, list):
            content = files.judged("", files.as_script([str(cell) for cell in cells]))
            self._keep(os.path.join(self._folder, "notebook.py"), _Read("notebook", "", content))

    def add_config(self, path: str) -> bool:
        """Whether it is new, and the job's own."""
        if is_new := path not in self._read and is_own(path):
            self._add(path, "config")
        return is_new

    def add_logged(self, path: str) -> None:
        """What Python has imported stays as it was then."""
        if path not in self._read or self._read[path].role == "logged":
            self._add(path, "logged")

    def forget_logged(self) -> None:
        for path in [path for path, read in self._read.items() if read.role == "logged"]:
            self._bytes -= len(self._read.pop(path).content.data)
            self._masked.pop(path, None)

    def add_launched(self, file: SourceFile) -> None:
        """One that only the supervisor's command names, such as a shell script."""
        if file.path not in self._read:
            self._read[file.path] = _Read(file.role, "", Content())
            self._masked[file.path] = file

    def sources(self) -> list[SourceFile]:
        found = []
        for path, read in list(self._read.items()):
            name = self._names.get(path) or self._name(path, read.module)
            if (file := self._masked.get(path)) is None:
                file = self._masked[path] = files.source_file(name, read.role, read.content)
                self.variables.update(_VARIABLE.findall(file.text or ""))
                file.note = file.note or (_EDITED if read.is_doubtful else None)
            file.path = name if os.path.isabs(file.path) else file.path
            file.role = "script" if path == self.script else file.role
            found.append(file)
        return found

    def _read_arguments(self) -> None:
        """Whenever they are new: `runpy` and `mp.spawn` set them after the probe has started."""
        given = getattr(sys, "argv", None) or [""]
        before, self._arguments = self._arguments, (given[0], len(given))
        if before == self._arguments:
            return
        with contextlib.suppress(FileNotFoundError):  # the working folder has been deleted
            self._folder = os.getcwd() if before is None else self._folder
            script, *words = map(str, given)
            script = os.path.abspath(script)
            is_installed = os.path.dirname(script).endswith("/bin") and not script.endswith(".py")
            if not is_installed and _is_the_jobs("", script, "") and os.path.isfile(script):
                self.script = self.script or script
                if script not in self._read:
                    self._add(script, "module")
            for path in files.named_files(words):
                self.add_config(path)

    def _add(self, path: str, role: str, module: str = "") -> None:
        if (content := files.read(path)) is not None:
            self._keep(os.path.abspath(path), _Read(role, module, content))

    def _keep(self, path: str, read: _Read) -> None:
        before = self._read.get(path)
        if before is not None:
            if before.content.data == read.content.data:
                return
            self._bytes -= len(before.content.data)
        elif len(self._read) >= files.MAX_FILES:
            path, read = (
                os.path.join(self._root, files.OTHERS),
                _Read(read.role, "", Content(refusal=files.TOO_MANY)),
            )
        total = self._bytes + len(read.content.data)
        is_crowding = total > _LIBRARIES_BYTES and read.module and not path.startswith(self._root)
        if total > files.MAX_TOTAL_BYTES or is_crowding:
            read = read._replace(content=Content(refusal=files.NO_ROOM))
        self._bytes += len(read.content.data)
        self._read[path] = read
        self._masked.pop(path, None)

    def _name(self, path: str, module: str) -> str:
        """The same in any checkout. A module outside the project goes by its import path."""
        parts = path.split(os.sep)
        depth = module.count(".") + 1 + (parts[-1] == "__init__.py")
        for root in [self._root] if module else [self._root, self._folder]:
            if path.startswith(root := os.path.join(root, "")):
                depth = path[len(root) :].count(os.sep) + 1
                break
        while (name := "/".join(parts[-depth:]).lstrip("/")) in self._taken and depth < len(parts):
            depth += 1
        self._names[path] = name
        self._taken.add(name)
        return name

    @functools.cached_property
    def _root(self) -> str:
        """The repository, or else the folder of the script or of its package."""
        home = os.path.dirname(self.script) if self.script else self._folder
        while os.path.isfile(os.path.join(home, "__init__.py")) and home != os.path.dirname(home):
            home = os.path.dirname(home)
        return files.repository_of(home) or home


def _is_the_jobs(module: str, path: str, suffix: str = ".py") -> bool:
    if "site-packages" in path or not path.endswith(suffix) or f"{module}.".startswith(_OTHERS):
        return False
    if module.partition(".")[0] == "tracker":  # ours, unless the project has one by that name
        ours = f"{path.rpartition('/tracker/')[0]}/tracker/pytest_plugin.py"
        return not ("/_tracker_api/" in path or os.path.isfile(ours)) and is_own(path)
    return is_own(path) and "/torchinductor_" not in path


def _variables(module: object) -> dict[str, Any]:
    """Asking a lazy module for an attribute would import it."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _process_start() -> float:
    with contextlib.suppress(OSError, AttributeError), open("/proc/self/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return time.time() - age
    return time.time()
