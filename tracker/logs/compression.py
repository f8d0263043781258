"""Compresses the logs of a run that has ended. They keep their names, sizes and offsets."""

import contextlib
import fcntl
import glob
import os
import secrets
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil

from tracker.logs.chunks import CHUNK, write_chunks
from tracker.logs.detached import start_detached
from tracker.logs.folder import LogFile, RunFolder
from tracker.logs.reader import NewerFormat, writer_of

MIN_BYTES = CHUNK  # a smaller log saves little, and stays open to grep
MAX_INLINE_BYTES = 4 << 20  # about a tenth of a second


def compress_logs(folder: RunFolder) -> None:
    """Returns at once: much work is left to a process of its own. A failure changes nothing."""
    with contextlib.suppress(OSError):
        if sum(log.size for log in _candidates(folder)) <= MAX_INLINE_BYTES:
            compress_now(folder)
            return
        start_detached("tracker.logs.compression", folder.path)


def compress_now(folder: RunFolder) -> None:
    """Compress each large log whose writer is known to be gone, however long that takes."""
    for log in _candidates(folder):
        with contextlib.suppress(OSError, NewerFormat, psutil.Error):
            if writer_is_gone(log):
                _compress(log)


def _candidates(folder: RunFolder) -> list[LogFile]:
    return [log for log in folder.logs() if not log.is_compressed and log.size >= MIN_BYTES]


def writer_is_gone(log: LogFile) -> bool:
    """Only a process of this host can be asked; each host's supervisor compresses its own."""
    header = writer_of(log)
    if header is None or header.host != socket.gethostname() or header.pid <= 0:
        return False
    try:
        writer = psutil.Process(header.pid)
        if writer.pid == os.getpid():
            return all(Path(file.path).name != log.path.name for file in writer.open_files())
        return writer.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _compress(log: LogFile) -> None:
    """The plain log goes only once the whole compressed one is on disk under its final name."""
    folder = log.path.parent
    partial = folder / f".{log.name}.{secrets.token_hex(4)}.partial"
    try:
        with log.path.open("rb") as source, partial.open("xb") as target:
            write_chunks(source, log.size, target)
            target.flush()
            os.fsync(target.fileno())
        # A writer in a container can share the host's name and not its process ids.
        if _looks_open(log.path) and not _looks_open(partial):
            return
        if log.path.stat().st_size != log.size:
            return
        shutil.copystat(log.path, partial)
        partial.replace(log.compressed_path)
        _sync(folder)
        log.path.unlink()
    finally:
        # Also those that a killed compression left.
        for leftover in folder.glob(f".{glob.escape(log.name)}.*.partial"):
            if leftover == partial or not log.path.exists():
                leftover.unlink(missing_ok=True)


def _looks_open(path: Path) -> bool:
    """Linux refuses a lease on a file open for writing; some file systems refuse every lease."""
    if sys.platform != "linux":
        return False
    with path.open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease must not end us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


if __name__ == "__main__":
    os.nice(5)
    compress_now(RunFolder(Path(sys.argv[1])))
