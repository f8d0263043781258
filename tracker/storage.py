"""A folder or bucket that several machines share: for a job's logs, or for a team's history.

All that is asked of it is to store whole files under new names, and to show them sooner or later.
A job imports this module, so only a bucket loads fsspec.
"""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tracker.errors import TrackerError, UsageError
from tracker.runners.probe.masking import mask

_S3_FAIL_FAST = {"connect_timeout": 5, "read_timeout": 20, "retries": {"total_max_attempts": 1}}
# At a job's start there is no next round: a node that misses the others is a run of its own.
_S3_RETRYING = {
    "connect_timeout": 2,
    "read_timeout": 5,
    "retries": {"total_max_attempts": 5, "mode": "standard"},
}
_MAX_VERSIONS = 4096


class Storage(Protocol):
    """Files are named relative to `address`, with `/` between the parts. Methods raise OSError."""

    address: str
    filesystem: Any = None  # a bucket's, from fsspec

    def put(self, name: str, content: bytes) -> None: ...

    def get(self, name: str) -> bytes: ...

    def upload(self, source: Path, name: str) -> None: ...

    def download(self, name: str, target: Path) -> None: ...

    def remove(self, name: str) -> None:
        """It need not be there."""

    def names(self, folder: str) -> list[str]:
        """What a folder holds, less its hidden files. A missing one holds nothing."""
        return [*self.list(folder)]

    def list(self, folder: str) -> dict[str, float]:
        """Those names, each with when it was stored, by the storage's own clock."""

    def url(self, name: str) -> str:
        return f"{self.address}/{name}" if name else self.address

    def now(self) -> float | None:
        """By its own clock, if it shows a new file at once."""
        name = secrets.token_hex(8)
        self.put(f"clock/{name}", b"")
        try:
            return self.list("clock").get(name)
        finally:
            self.remove(f"clock/{name}")

    def describe_error(self, error: OSError) -> str:
        return f"cannot use {self.address}: {str(error.strerror or error).rstrip('.')}."


class Folder(Storage):
    """Not through fsspec, whose listing of a folder fails if a file goes while it looks."""

    def __init__(self, address: str) -> None:
        self.address = address

    def put(self, name: str, content: bytes) -> None:
        self._write(name, lambda draft: draft.write_bytes(content))

    def get(self, name: str) -> bytes:
        return Path(self.address, name).read_bytes()

    def upload(self, source: Path, name: str) -> None:
        self._write(name, lambda draft: shutil.copyfile(source, draft))

    def download(self, name: str, target: Path) -> None:
        shutil.copyfile(Path(self.address, name), target)

    def remove(self, name: str) -> None:
        Path(self.address, name).unlink(missing_ok=True)

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return [name for name in os.listdir(Path(self.address, folder)) if _is_shown(name)]
        return []

    def list(self, folder: str) -> dict[str, float]:
        found = {}
        for name in self.names(folder):
            with contextlib.suppress(FileNotFoundError):
                found[name] = Path(self.address, folder, name).stat().st_mtime
        return found

    def _write(self, name: str, fill: Callable[[Path], object]) -> None:
        path = Path(self.address, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{secrets.token_hex(8)}")
        try:
            fill(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class TeamFolder(Folder):
    """Files are flushed to disk, and get the top folder's permissions whatever the umask."""

    def _write(self, name: str, fill: Callable[[Path], object]) -> None:
        root = Path(self.address)
        root.mkdir(parents=True, exist_ok=True)
        mode = root.stat().st_mode
        for folder in reversed(Path(name).parents[:-1]):
            with contextlib.suppress(FileExistsError):
                (root / folder).mkdir()
                _chmod(root / folder, mode & 0o7777)

        def fill_and_flush(draft: Path) -> None:
            fill(draft)
            _chmod(draft, mode & 0o666)
            with draft.open("rb") as file:
                os.fsync(file.fileno())

        super()._write(name, fill_and_flush)


class Bucket(Storage):
    """Any object store that fsspec knows."""

    _credential_errors: tuple[type[Exception], ...] = ()

    def __init__(self, address: str, **options: Any) -> None:
        import fsspec

        scheme, shown = address.partition("://")[0], mask(address)
        try:
            self.filesystem, root = fsspec.url_to_fs(
                address, use_listings_cache=False, skip_instance_cache=True, **options
            )
        except ImportError as error:
            extra = "Install tracker's `s3` extra: in its checkout, pip install '.[s3]'"
            advice = extra if scheme == "s3" else error
            raise UsageError(f"{shown} needs a package that is missing. {advice}.") from error
        except ValueError as error:
            raise UsageError(f"{shown} is neither a folder nor a bucket: {error}.") from error
        self.address = f"{scheme}://{root.rstrip('/')}"

    def put(self, name: str, content: bytes) -> None:
        self._call(self.filesystem.pipe_file, self.url(name), content)

    def get(self, name: str) -> bytes:
        return bytes(self._call(self.filesystem.cat_file, self.url(name)))

    def upload(self, source: Path, name: str) -> None:
        self._call(self.filesystem.put_file, str(source), self.url(name))

    def download(self, name: str, target: Path) -> None:
        self._call(self.filesystem.get_file, self.url(name), str(target))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(self.filesystem.rm_file, self.url(name))

    def list(self, folder: str) -> dict[str, float]:
        try:
            entries = self._call(self.filesystem.ls, self.url(folder), detail=True)
        except FileNotFoundError:
            return {}
        times = {entry["name"].rpartition("/")[2]: entry.get("LastModified") for entry in entries}
        return {
            name: at.timestamp() if at else 0.0 for name, at in times.items() if _is_shown(name)
        }

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except OSError:
            raise
        except self._credential_errors as error:
            raise PermissionError(" ".join(str(error).split())) from error
        except Exception as error:  # each client library has many kinds, with no common base
            raise ConnectionError(str(error) or type(error).__name__) from error


class JobBucket(Bucket):
    """S3 beside a running job: short timeouts, and no old versions left behind."""

    def __init__(self, address: str, retrying: bool = False) -> None:
        super().__init__(address, config_kwargs=_S3_RETRYING if retrying else _S3_FAIL_FAST)
        from botocore.exceptions import NoCredentialsError, ParamValidationError

        self._credential_errors = (NoCredentialsError, ParamValidationError)
        self.filesystem.retries = 1  # the next round is the retry
        # In a versioned bucket, a plain delete leaves a marker that each listing must step over.
        self._versions: dict[str, list[str]] | None = {}  # of the files that were put lately

    def put(self, name: str, content: bytes) -> None:
        response = self._call(self.filesystem.pipe_file, self.url(name), content)
        if self._versions is not None and (version := (response or {}).get("VersionId")):
            self._versions.setdefault(name, []).append(version)
            if len(self._versions) > _MAX_VERSIONS:
                del self._versions[next(iter(self._versions))]

    def remove(self, name: str) -> None:
        if self._versions and name in self._versions:
            bucket, key, _ = self.filesystem.split_path(self.url(name))
            delete = partial(self.filesystem.call_s3, "delete_object", Bucket=bucket, Key=key)
            try:
                with contextlib.suppress(FileNotFoundError):
                    for version in self._versions[name]:
                        self._call(delete, VersionId=version)
                    del self._versions[name]
                return
            except PermissionError:  # s3:DeleteObjectVersion is a right of its own
                self._versions = None
        super().remove(name)


def open_storage(address: str, retrying: bool = False) -> Storage:
    """For the logs of a running job."""
    if re.fullmatch(r"s3://[^/@]+(/.*)?", address):
        return JobBucket(address, retrying)
    if "://" in address:
        raise UsageError(f"the storage must be a folder or s3://BUCKET/PATH, not {mask(address)}.")
    return Folder(str(Path(address).expanduser().absolute()))


def open_team_storage(address: str) -> Storage:
    """For a history."""
    address = address.removeprefix("file://")
    if re.match(r"[a-z][a-z0-9+]+://", address):
        return Bucket(address)
    return TeamFolder(str(Path(address).expanduser().resolve()))


def permanent_error(storage: Storage, error: OSError) -> TrackerError | None:
    """For an error that waiting will not fix."""
    permanent = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError)
    return TrackerError(storage.describe_error(error)) if isinstance(error, permanent) else None


def _is_shown(name: str) -> bool:
    return bool(name) and not name.startswith(".")


def _chmod(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no permissions
        path.chmod(mode)
