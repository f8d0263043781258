"""What each node tells the others. It is all in a file's name, so one listing shows every node."""

import re
import secrets
import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from tracker.storage import Storage

PULSE_S = 2.0
FOLLOWER = "z"  # starts the key of a node that never leads


class Stage(StrEnum):
    RUNNING = "running"
    ENDED = "ended"  # its job has; the supervisor may still be waiting for the other nodes
    GONE = "gone"


_NAME = re.compile(
    rf"({FOLLOWER}?\d{{5}}[0-9a-f]+)\.(\d+)\.([0-9a-f]*)\.(\d+)\.(\d+)\.(\d+)\.([a-z]*)"
    rf"\.({'|'.join(Stage)})",
    re.ASCII,
)


@dataclass(frozen=True)
class Pulse:
    node: str  # its key; the lowest that is heard from leads
    launch: int = 0
    step: str = ""  # stands for the Slurm step that started it
    parcels: int = 0  # that it has shipped
    attempts: int = 0  # of the run, up to the last that had a rank on it
    alarms: int = 0  # grows when it wants every rank to record whole steps
    kill: str = ""  # why every node must end its job
    stage: Stage = Stage.RUNNING
    stored_at: float = field(default=0.0, compare=False)

    @property
    def position(self) -> int:
        return int(self.node.removeprefix(FOLLOWER)[:5])

    @property
    def name(self) -> str:
        counts = f"{self.parcels}.{self.attempts}.{self.alarms}"
        return f"{self.node}.{self.launch}.{self.step}.{counts}.{self.kill}.{self.stage}"

    @classmethod
    def from_name(cls, name: str, stored_at: float = 0.0) -> Self | None:
        if (found := _NAME.fullmatch(name)) is None:
            return None
        node, launch, step, parcels, attempts, alarms, kill, stage = found.groups()
        counts = int(parcels), int(attempts), int(alarms)
        return cls(node, int(launch), step, *counts, kill, Stage(stage), stored_at)


def new_key(position: int, follows: bool) -> str:
    """Keys sort by position, then by the time of arrival."""
    order = f"{position:05d}{time.time_ns() // 1000:x}"
    return f"{FOLLOWER if follows else ''}{order}{secrets.token_hex(2)}"


def pulses_folder(run_id: str) -> str:
    return f"runs/{run_id}/pulses"


def read_pulses(storage: Storage, run_id: str) -> dict[str, Pulse]:
    """Each node's latest."""
    listed = storage.list(pulses_folder(run_id))
    found = filter(None, (Pulse.from_name(*entry) for entry in listed.items()))
    return {pulse.node: pulse for pulse in sorted(found, key=lambda pulse: pulse.parcels)}
