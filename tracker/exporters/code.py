"""Gives a run's recorded code back as files."""

import io
import re
import zipfile
from pathlib import Path

from tracker.analysis.changes import Setup
from tracker.errors import UsageError
from tracker.exporters.destination import staging_folder


def patch(setup: Setup) -> str:
    return "".join(file.text or "" for file in (setup.uncommitted or {}).values())


def requirements(setup: Setup) -> str:
    """As `pip freeze` gives them."""
    lines = (
        f"{n} @ {source}" if source else f"{n}=={version}" for n, version, source in setup.packages
    )
    return "".join(f"{' '.join(line.split())}\n" for line in lines)


def write_folder(setup: Setup, folder: Path) -> int:
    """Returns the number of files. The folder appears whole, and must be new or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder. Give another --output.")
    if folder.exists():
        folder.rmdir()
    contents = _contents(setup)
    with staging_folder([folder], overwrite=False) as drafts:
        for name, text in contents.items():
            file = drafts / folder.name / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
    return len(contents)


def as_zip(setup: Setup) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in _contents(setup).items():
            archive.writestr(name, text)
    return buffer.getvalue()


def _contents(setup: Setup) -> dict[str, str]:
    files = {f"code/{_inside(path)}": one.text for path, one in setup.files.items()}
    others = {"uncommitted.patch": patch(setup), "requirements.txt": requirements(setup)}
    found = {name: text for name, text in files.items() if text is not None}
    return found | {name: text for name, text in others.items() if text}


def _inside(path: str) -> str:
    """A run may come from someone else's archive, so its paths must not lead out of the folder."""
    parts = re.split(r"[/\\]", path.replace("\0", "_"))
    return "/".join(
        f"_{part}" if part.lower() in ("", ".", "..", ".git") else part for part in parts
    )
