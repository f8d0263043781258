"""Leaves work on a run's folder to a process that outlives this one."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def start_detached(module: str, folder: Path, keep: Sequence[int] = ()) -> None:
    """It gets none of this process's descriptors but those to `keep`."""
    command = [sys.executable, "-m", module, str(folder.absolute())]
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", *command],
        # From there `tracker` is this package, whatever the user's own folder holds.
        cwd=Path(__file__).parents[2],
        # It is no part of a job, even if a job has started it.
        env={name: text for name, text in os.environ.items() if not name.startswith("TRACKER_")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=keep,
        start_new_session=True,
        check=False,
    )
