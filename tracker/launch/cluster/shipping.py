"""Sends a node's spool to the storage."""

import os
from dataclasses import replace
from typing import Any

from tracker.launch.cluster.parcels import CRATE, MOST_BYTES, Tail, crate_name, pack, parcel_name
from tracker.launch.cluster.pulses import Pulse, Stage, pulses_folder
from tracker.logs.folder import RunFolder
from tracker.storage import Storage


class Shipper:
    """A round that fails raises OSError, and the next goes on from there."""

    def __init__(self, storage: Storage, spool: RunFolder, pulse: Pulse) -> None:
        self.pulse = pulse
        self._storage, self._spool, self._tail = storage, spool, Tail(spool)
        # An upload that failed may still land, so its name is never used for other bytes.
        self._unsent: bytes | None = None
        self._crate: list[bytes] = []
        self._pulses: list[str] = []
        self._obsolete: list[str] = []

    def ship(self, **news: Any) -> None:
        """Send all that has been written, then a pulse with these changes."""
        self._send_unsent()
        self._tail.look()
        while pieces := self._tail.take():
            self._unsent = pack(pieces)
            self._tail.confirm(pieces)
            self._send_unsent()
        self.pulse = replace(self.pulse, attempts=self._attempts(), **news)
        name = f"{pulses_folder(self._spool.id)}/{self.pulse.name}"
        self._storage.put(name, b"")
        # Two are kept, since a listing can miss both of a file and its successor.
        names, kept = [*dict.fromkeys([*self._pulses, name])], 2 - (self.pulse.stage is Stage.GONE)
        self._obsolete[:0], self._pulses = names[:-kept], names[-kept:]
        self._tidy(len(self._obsolete) if self.pulse.stage is Stage.GONE else 4)

    def _send_unsent(self) -> None:
        if self._unsent is None:
            return
        run_id, node, number = self._spool.id, self.pulse.node, self.pulse.parcels
        self._storage.put(parcel_name(run_id, node, number), self._unsent)
        crate = [*self._crate, self._unsent] if number % CRATE else [self._unsent]
        if len(crate) == CRATE:
            self._storage.put(crate_name(run_id, node, number), b"".join(crate))
            self._obsolete += [parcel_name(run_id, node, number - n) for n in range(CRATE)][::-1]
        # Large parcels stay as they are: the crate would not fill.
        self._crate = crate if sum(map(len, crate)) < 4 * MOST_BYTES else []
        self._unsent, self.pulse = None, replace(self.pulse, parcels=number + 1)

    def _tidy(self, most: int) -> None:
        for name in self._obsolete[:most]:
            self._storage.remove(name)
            self._obsolete.remove(name)

    def _attempts(self) -> int:
        claims = self._spool.path / "claims"
        names = os.listdir(claims) if claims.is_dir() else []
        return max([self.pulse.attempts, *(int(name) + 1 for name in names if name.isdigit())])
