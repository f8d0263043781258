"""A folder or bucket that every node can reach.

All that is asked of it is to store whole files under new names, and to show them sooner or later.
"""

import contextlib
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from tracker.errors import TrackerError, UsageError
from tracker.runners.probe.masking import mask

_S3_LIMITS = {"connect_timeout": 5, "read_timeout": 20, "retries": {"total_max_attempts": 1}}
# At the start there is no next round: a node that misses the others is a run of its own.
_S3_PATIENCE = {
    "connect_timeout": 2,
    "read_timeout": 5,
    "retries": {"total_max_attempts": 5, "mode": "standard"},
}
_MAX_VERSIONS = 4096


class Storage(ABC):
    """Its methods raise OSError."""

    def __init__(self, address: str) -> None:
        self.address = address

    @abstractmethod
    def put(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def get(self, name: str) -> bytes: ...

    @abstractmethod
    def remove(self, name: str) -> None:
        """It need not be there."""

    @abstractmethod
    def list(self, folder: str) -> dict[str, float]:
        """The names in a folder, each with when it was stored, by the storage's own clock."""

    def now(self) -> float | None:
        """By its own clock, if it shows a new file at once."""
        name = secrets.token_hex(8)
        self.put(f"clock/{name}", b"")
        try:
            return self.list("clock").get(name)
        finally:
            self.remove(f"clock/{name}")

    def trouble(self, error: OSError) -> str:
        return f"cannot use {self.address}: {str(error.strerror or error).rstrip('.')}."


class Folder(Storage):
    def put(self, name: str, content: bytes) -> None:
        path = Path(self.address, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{secrets.token_hex(8)}")
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def get(self, name: str) -> bytes:
        return Path(self.address, name).read_bytes()

    def remove(self, name: str) -> None:
        Path(self.address, name).unlink(missing_ok=True)

    def list(self, folder: str) -> dict[str, float]:
        found = {}
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(Path(self.address, folder)):
                with contextlib.suppress(FileNotFoundError):
                    found[name] = Path(self.address, folder, name).stat().st_mtime
        return {name: stored for name, stored in found.items() if not name.startswith(".")}


class Bucket(Storage):
    def __init__(self, address: str, retrying: bool = False) -> None:
        super().__init__(address)
        limits = _S3_PATIENCE if retrying else _S3_LIMITS
        try:
            import fsspec

            self._files = fsspec.filesystem(
                "s3", config_kwargs=limits, use_listings_cache=False, skip_instance_cache=True
            )
        except ImportError:
            raise UsageError(
                f"{address} needs tracker's s3 extra: in its checkout, pip install '.[s3]'."
            ) from None
        self._files.retries = 1  # the next round is the retry
        # In a versioned bucket, a plain delete leaves a marker that each listing must step over.
        self._versions: dict[str, list[str]] | None = {}  # of the files that were put lately

    def put(self, name: str, content: bytes) -> None:
        with _as_os_errors():
            answer = self._files.pipe_file(f"{self.address}/{name}", content)
        if self._versions is not None and (version := (answer or {}).get("VersionId")):
            self._versions.setdefault(name, []).append(version)
            if len(self._versions) > _MAX_VERSIONS:
                del self._versions[next(iter(self._versions))]

    def get(self, name: str) -> bytes:
        with _as_os_errors():
            return bytes(self._files.cat_file(f"{self.address}/{name}"))

    def remove(self, name: str) -> None:
        path = f"{self.address}/{name}"
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            if self._versions and name in self._versions:
                bucket, key, _ = self._files.split_path(path)
                try:
                    for version in self._versions[name]:
                        self._files.call_s3(
                            "delete_object", Bucket=bucket, Key=key, VersionId=version
                        )
                    del self._versions[name]
                    return
                except PermissionError:  # s3:DeleteObjectVersion is a right of its own
                    self._versions = None
            self._files.rm_file(path)

    def list(self, folder: str) -> dict[str, float]:
        try:
            with _as_os_errors():
                entries = self._files.ls(f"{self.address}/{folder}", detail=True)
        except FileNotFoundError:
            return {}
        times = {entry["name"].rpartition("/")[2]: entry.get("LastModified") for entry in entries}
        return {name: stored.timestamp() if stored else 0.0 for name, stored in times.items()}


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    from botocore.exceptions import NoCredentialsError, ParamValidationError

    try:
        yield
    except OSError:
        raise
    except (NoCredentialsError, ParamValidationError) as error:
        raise PermissionError(" ".join(str(error).split())) from error
    except Exception as error:  # botocore and aiohttp have many kinds, with no common base
        raise ConnectionError(str(error) or type(error).__name__) from error


def open_storage(address: str, retrying: bool = False) -> Storage:
    if re.fullmatch(r"s3://[^/@]+(/.*)?", address):
        return Bucket(address.rstrip("/"), retrying)
    if "://" in address:
        raise UsageError(f"the storage must be a folder or s3://BUCKET/PATH, not {mask(address)}.")
    return Folder(str(Path(address).expanduser().absolute()))


def refusal(storage: Storage, error: OSError) -> TrackerError | None:
    """For an error that waiting will not mend."""
    lasting = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError)
    return TrackerError(storage.trouble(error)) if isinstance(error, lasting) else None
