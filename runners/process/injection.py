"""Gets the probe into a job whose environment holds nothing of tracker."""

import hashlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from ..probe import variables
from ..probe.hooks.api_finder import API

_SOURCE = Path(__file__).resolve().parents[1] / "probe"
_PACKAGE = Path(__file__).absolute().parents[2]
# What `import tracker` needs in a job, besides the probe. All of it keeps to Python 3.9.
API_FILES = (
    *("__init__.py", "errors.py", "pytest_plugin.py", "api/*.py", "integrations/*.py"),
    *("analysis/__init__.py", "analysis/description.py", "analysis/phrases.py"),
    *("logs/__init__.py", "logs/chunks.py", "logs/folder.py"),
    *("runners/__init__.py", "runners/process/__init__.py", "runners/process/provenance.py"),
)
_OF_ANOTHER_RUN = {
    *(variables.RANK_TAKEN, variables.NODE, variables.FIRST_ATTEMPT),
    *(variables.ROUND, variables.RELAY, variables.SHARED_FOLDER),
    *(variables.SWEEP, variables.TRIAL, variables.DECLARED),
}
# Installed hooks hold this, so the name that it imports must stay. If tracker has since been
# removed, the job must still run.
_START_SUPERVISOR = f"""import os
try:
    from tracker.cli.unasked import main
except Exception as error:
    print("tracker: the job goes on unrecorded:", error, file=sys.stderr, flush=True)
    for name in {(variables.RECORD, variables.RELAY, variables.RUN_FOLDER)}:
        os.environ.pop(name, None)
    os.execv(sys.argv[2], sys.argv[2:])
main(sys.argv[2:])
"""


def recording_environment(
    data_path: str | os.PathLike[str],
    run_path: str | os.PathLike[str],
    environ: Mapping[str, str],
    search_path: str | None = None,
) -> dict[str, str]:
    """`environ`, changed so that every Python started in it records into the run's folder."""
    return {name: value for name, value in environ.items() if name not in _OF_ANOTHER_RUN} | {
        "PYTHONPATH": search_path or path_with_probe(data_path, environ.get("PYTHONPATH", "")),
        "TRACKER_DIR": str(Path(data_path).absolute()),
        variables.RUN_FOLDER: str(Path(run_path).absolute()),
    }


def path_with_probe(data_path: str | os.PathLike[str], search_path: str) -> str:
    data = Path(data_path).absolute()
    # PYTHONPATH has no way to quote its separator.
    home = Path.home() / ".cache" / "tracker" if os.pathsep in str(data) else data
    inherited = search_path.split(os.pathsep) if search_path else []
    own = (entry for entry in inherited if not has_probe(entry))
    return os.pathsep.join([str(_copy_probe(home)), *own])


def own_python(code: str) -> list[str]:
    """Runs `code` with this tracker, whatever the job's environment holds."""
    home = str(Path(sys.modules["tracker"].__path__[0]).absolute().parent)
    entries = sys.path if sys.flags.safe_path else sys.path[1:]
    path = [os.path.abspath(entry) for entry in entries if not has_probe(entry)]
    start = f"import json, sys\nsys.path[:] = json.loads(sys.argv[1])\n{code}"
    path = path if home in path else [home, *path]
    return [sys.executable, "-I", "-S", "-c", start, json.dumps(path)]


def supervisor_command() -> list[str]:
    """With which a Python starts a supervisor for itself. The job's command follows."""
    return own_python(_START_SUPERVISOR)


def has_probe(path_entry: str) -> bool:
    return os.path.isdir(os.path.join(path_entry, variables.PACKAGE))


def _copy_probe(home: Path) -> Path:
    """A copy named for its content, so that an upgrade changes nothing under a running job."""
    files = _probe_files()
    content = hashlib.sha256()
    for name, data in files.items():
        content.update(b"%b\0%d\0%b" % (name.encode(), len(data), data))
    target = home / "probe" / content.hexdigest()[:16]
    if target.is_dir():
        return target
    draft = target.with_name(f".{secrets.token_hex(8)}")
    try:
        for name, data in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        draft.rename(target)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not target.is_dir():  # otherwise another run has just made the same copy
            raise
    if os.environ.get("PYTHONDONTWRITEBYTECODE"):  # each process of a job would compile it anew
        import compileall

        compileall.compile_dir(target, quiet=2)
    return target


def _probe_files() -> dict[str, bytes]:
    files = {"sitecustomize.py": (_SOURCE / "boot.py").read_bytes()}
    for path in sorted(_SOURCE.rglob("*")):
        name = path.relative_to(_SOURCE)
        if "__pycache__" not in name.parts and path.is_file():
            files[f"{variables.PACKAGE}/{name}"] = path.read_bytes()
    for pattern in API_FILES:
        for path in sorted(_PACKAGE.glob(pattern)):
            files[f"{API}/{path.relative_to(_PACKAGE)}"] = path.read_bytes()
    return files
