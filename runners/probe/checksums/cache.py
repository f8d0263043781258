"""The user's cache folder, and the background processes that fill it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Mapping, Sequence


def path(name: str) -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/.cache")
    # Without a home, `expanduser` leaves a relative path; nothing can be made under /dev/null.
    return os.path.join(cache if os.path.isabs(cache) else os.devnull, "tracker", name)


def is_claimed(target: str, retry_s: float) -> bool:
    """Whether some process has lately begun to make this file."""
    try:
        return time.time() - os.stat(f"{target}.started").st_mtime <= retry_s
    except OSError:
        return False


def start_once(
    target: str,
    retry_s: float,
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
) -> bool:
    """Start the command that makes a file, unless another process has. False if none can."""
    import subprocess

    try:
        os.makedirs(os.path.dirname(target), mode=0o700, exist_ok=True)
        if _claim(target, retry_s):
            # The shell returns at once, so the job has no child to wait for.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command],
                cwd=os.path.dirname(target),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                check=False,
            )
    except OSError:
        return False
    return True


def _claim(target: str, retry_s: float) -> bool:
    marker = f"{target}.started"
    with contextlib.suppress(FileNotFoundError):
        if time.time() - os.stat(marker).st_mtime > retry_s:
            os.unlink(marker)
    try:
        os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True
