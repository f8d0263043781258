"""Gives the members of one launch the same run id, and the next launch there another.

People use one rendezvous for job after job, so each launch takes a numbered turn under it, and
leaves an empty file `launches/<rendezvous>/<turn>.<run id>`. Members that start at the same moment
may not see each other's file, so the id follows from the turn, and all arrive at the same.
"""

import hashlib
import re
from collections.abc import Callable

from tracker.storage import Storage

_TURN = re.compile(r"([0-9]+)\.([0-9a-f]+)")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def launches_folder(*rendezvous: object) -> str:
    return f"launches/{digest(*rendezvous)}"


def run_id_at(
    storage: Storage, rendezvous: str, salt: object, may_join: Callable[[str, float], bool]
) -> str:
    """That of the latest turn if `may_join(run_id, stored_at)`, or else that of the next.

    `salt` is the same for all members, and keeps ids apart from those of an emptied storage.
    """
    folder, turn = launches_folder(rendezvous), 0
    found = ((_TURN.fullmatch(name), at) for name, at in storage.list(folder).items())
    if turns := [(int(match[1]), match[2], at) for match, at in found if match]:
        turn, run_id, stored_at = max(turns)
        if may_join(run_id, stored_at):
            return run_id
        turn += 1
    run_id = digest(rendezvous, turn, salt)
    storage.put(f"{folder}/{turn}.{run_id}", b"")
    return run_id
