"""The shared folder or bucket that holds a history. A file appears in it whole, or not at all."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import fsspec

from tracker.errors import TrackerError, UsageError
from tracker.runners.probe.masking import mask
from tracker.store.files import flush


class Location:
    """Files are named relative to it, with `/` between the parts."""

    def __init__(self, address: str) -> None:
        self._address = mask(address)
        found = re.match(r"([a-z][a-z0-9+]+)://", address)
        self._scheme = found[1] if found and found[1] != "file" else None
        if self._scheme is None:
            self.filesystem = fsspec.filesystem("file")
            self._root = str(Path(address.removeprefix("file://")).expanduser().resolve())
            return
        try:
            self.filesystem, root = fsspec.url_to_fs(
                address, use_listings_cache=False, skip_instance_cache=True
            )
        except ImportError as error:
            advice = "Install tracker's `s3` extra" if self._scheme == "s3" else error
            raise UsageError(f"{self} needs a package that is missing. {advice}.") from error
        except ValueError as error:
            raise UsageError(f"{self} is neither a folder nor a bucket: {error}.") from error
        self._root = root.rstrip("/")

    def __str__(self) -> str:
        return self._address

    @property
    def is_folder(self) -> bool:
        return self._scheme is None

    def url(self, name: str) -> str:
        return self._path(name) if self.is_folder else f"{self._scheme}://{self._path(name)}"

    def names(self, folder: str = "") -> list[str]:
        """What a folder holds, less its hidden files. A missing one holds nothing."""
        paths: list[str] = []
        with self._trying("read"), contextlib.suppress(FileNotFoundError):
            # Not fsspec's listing of a folder, which fails if a file goes while it looks.
            path = self._path(folder)
            paths = os.listdir(path) if self.is_folder else self.filesystem.ls(path, detail=False)
        names = (path.rpartition("/")[2] for path in paths)
        return sorted(name for name in names if name and not name.startswith("."))

    def read(self, name: str) -> bytes | None:
        with self._trying("read"), contextlib.suppress(FileNotFoundError):
            return bytes(self.filesystem.cat_file(self._path(name)))
        return None

    def fetch(self, name: str, target: Path) -> None:
        with self._trying(f"fetch {name} from"):
            self.filesystem.get_file(self._path(name), str(target))

    def put(self, source: Path, name: str) -> None:
        with self._trying("write in"):
            if self.is_folder:
                self._put_in_folder(source, name)
            else:
                self.filesystem.put_file(str(source), self._path(name))

    def _put_in_folder(self, source: Path, name: str) -> None:
        """With the permissions of the top folder, whatever the umask: a team writes here."""
        root, target = Path(self._root), Path(self._path(name))
        root.mkdir(parents=True, exist_ok=True)
        mode = root.stat().st_mode
        for folder in reversed(Path(name).parents[:-1]):
            with contextlib.suppress(FileExistsError):
                (root / folder).mkdir()
                _permit(root / folder, mode)
        draft = target.with_name(f".{secrets.token_hex(8)}")
        try:
            shutil.copyfile(source, draft)
            _permit(draft, mode & 0o666)
            flush(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    @contextlib.contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except NotADirectoryError as error:
            raise UsageError(f"{self} is not a folder.") from error
        except Exception as error:  # each kind of storage has errors of its own
            reason = " ".join(str(getattr(error, "strerror", None) or error).split())
            raise TrackerError(f"cannot {action} {self}: {mask(reason).rstrip('.')}.") from error


def _permit(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no permissions
        path.chmod(mode & 0o7777)
