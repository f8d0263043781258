"""The folder on a node's own disk in which its ranks write, until all of it has been shipped."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from tracker.errors import TrackerError
from tracker.launch.cluster.pulses import Pulse, Stage, read_pulses
from tracker.launch.cluster.shipping import Shipper
from tracker.logs.compression import writer_is_gone
from tracker.logs.folder import RunFolder
from tracker.logs.mounts import SPOOL_PREFIX, new_spool
from tracker.storage import Storage

_LABEL = "label.json"


class Spool:
    """Whoever ships it holds a lock on its label, so that no one else does."""

    def __init__(self, home: Path) -> None:
        self._home, self._label = home, (home / _LABEL).open("r+")
        try:
            fcntl.flock(self._label, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._label.close()
            raise
        except OSError:  # a file system without locks
            pass
        label = json.load(self._label)
        self.address: str = label["storage"]
        self.folder = RunFolder(home / label["run"])
        self._first_pulse: str = label["pulse"]

    @classmethod
    def create(cls, run_id: str, storage: Storage, pulse: Pulse) -> Self:
        try:
            return cls.label(new_spool(run_id).path.parent, run_id, storage, pulse)
        except OSError as error:
            raise TrackerError(
                f"cannot make a spool: {error.strerror}. Set TMPDIR to a folder on a local disk."
            ) from error

    @classmethod
    def label(cls, home: Path, run_id: str, storage: Storage, pulse: Pulse) -> Self:
        """From then on `tracker sync` can ship it, should this process go."""
        label = {"run": run_id, "storage": storage.address, "pulse": pulse.name}
        (home / _LABEL).write_text(json.dumps(label))
        return cls(home)

    @classmethod
    def left_behind(cls) -> Iterator[Self]:
        """This user's spools on this machine that no supervisor is shipping."""
        for home in sorted(Path(tempfile.gettempdir()).glob(f"{SPOOL_PREFIX}*")):
            try:
                if home.lstat().st_uid == os.getuid() and any(home.glob("*/")):
                    yield cls(home)
            except (OSError, ValueError, KeyError):
                continue

    def ship_again(self, storage: Storage) -> None:
        """From its start, since what had arrived is not known."""
        first = Pulse.from_name(self._first_pulse)
        assert first is not None
        is_complete = all(map(writer_is_gone, self.folder.logs()))
        pulse = read_pulses(storage, self.folder.id).get(first.node, first)
        Shipper(storage, self.folder, pulse).ship(stage=Stage.GONE)
        if is_complete:
            self.remove()

    def remove(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)
        self.release()

    def release(self) -> None:
        self._label.close()
