"""Numbers the starts of a job without any word between the ranks.

A launch marks its attempt with a link in the run's folder, and each rank claims its place in it.
A rank whose place is taken, or whose launch differs, belongs to the next attempt.
Nodes that share no folder count on from the same first attempt, by the rounds of their rendezvous.
"""

from __future__ import annotations

import contextlib
import os

from . import variables


def claim_attempt(run_folder: str, rank: int, world_size: int) -> int:
    claims = os.path.join(run_folder, "claims")
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    launch, least = f"{world_size}-{restarts}", 0
    if variables.FIRST_ATTEMPT in os.environ:
        least = int(os.environ[variables.FIRST_ATTEMPT])
        least += int(os.environ.get(variables.ROUND, restarts))
        launch += f"-{least}"
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(claims)
        attempt = max([least, *(int(name) for name in os.listdir(claims) if name.isdigit())])
        while not _take_place(os.path.join(claims, str(attempt)), launch, rank):
            attempt += 1
    except OSError:  # a file system without links
        return max(least, int(restarts))
    return attempt


def _take_place(marker: str, launch: str, rank: int) -> bool:
    with contextlib.suppress(FileExistsError):
        os.symlink(launch, marker)
    if os.readlink(marker) != launch:
        return False
    try:
        os.symlink(launch, f"{marker}.{rank}")
    except FileExistsError:
        return False
    return True
