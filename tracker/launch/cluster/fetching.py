"""Brings what the nodes have shipped into a run's folder."""

import contextlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tracker.launch.cluster.parcels import CRATE, Gap, crate_name, deliver, parcel_name, unpack
from tracker.launch.cluster.pulses import Pulse
from tracker.logs.folder import RunFolder
from tracker.storage import Folder, Storage

NOTE = "fetched.json"  # in the run's folder: the parcels of each node that it holds
_AT_ONCE = 16


def fetch(storage: Storage, folder: RunFolder, pulses: Iterable[Pulse]) -> bool:
    """Whether anything was new. One node's failure is raised once the others are done."""
    counts = _fetched(folder)

    def catch_up(pulse: Pulse) -> None:
        while (number := counts.get(pulse.node, 0)) < pulse.parcels:
            content, count = _next_parcels(storage, folder.id, pulse, number)
            for piece in unpack(content):
                deliver(piece, folder)
            counts[pulse.node] = count

    def mend(pulse: Pulse) -> None:
        try:
            catch_up(pulse)
        except Gap:  # a log was deleted or cut short here
            counts[pulse.node] = 0
            catch_up(pulse)

    behind = [pulse for pulse in pulses if counts.get(pulse.node, 0) < pulse.parcels]
    if not behind:
        return False
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = [pool.submit(mend, pulse) for pulse in behind]
    Folder(str(folder.path)).put(NOTE, json.dumps(counts).encode())
    for result in results:
        result.result()
    return True


def _fetched(folder: RunFolder) -> dict[str, int]:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        counts = json.loads((folder.path / NOTE).read_bytes())
        return {node: int(count) for node, count in counts.items()}
    return {}


def _next_parcels(storage: Storage, run_id: str, pulse: Pulse, number: int) -> tuple[bytes, int]:
    """The parcel or its crate, and the number of the first parcel after it."""
    after_crate = number - number % CRATE + CRATE
    single = parcel_name(run_id, pulse.node, number), number + 1
    crate = crate_name(run_id, pulse.node, number), after_crate
    # NFS remembers for a while that a name was missing, so the likelier one is asked for first.
    first, second = (crate, single) if pulse.parcels > after_crate else (single, crate)
    try:
        return storage.get(first[0]), first[1]
    except FileNotFoundError:
        return storage.get(second[0]), second[1]
