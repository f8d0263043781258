"""Which nodes a run has, which of them leads, and what they tell each other.

A heartbeat is an empty file whose name holds all of it, so one listing shows every node.
"""

import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from tracker.storage import Storage

HEARTBEAT_S = 2.0
QUIET_S = 30.0  # a node that has been silent for this long no longer leads, and is not waited for
_MAX_ROUND_S = 10.0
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
class Heartbeat:
    node: str  # its key; the lowest that is heard from leads
    launch: int = 0
    step: str = ""  # stands for the Slurm step that started it
    segments: int = 0  # that it has shipped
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
        counts = f"{self.segments}.{self.attempts}.{self.alarms}"
        return f"{self.node}.{self.launch}.{self.step}.{counts}.{self.kill}.{self.stage}"

    @classmethod
    def from_name(cls, name: str, stored_at: float = 0.0) -> Self | None:
        if (found := _NAME.fullmatch(name)) is None:
            return None
        node, launch, step, segments, attempts, alarms, kill, stage = found.groups()
        counts = int(segments), int(attempts), int(alarms)
        return cls(node, int(launch), step, *counts, kill, Stage(stage), stored_at)


def new_node_key(position: int, may_lead: bool) -> str:
    """Keys sort by position, then by the time of arrival."""
    order = f"{position:05d}{time.time_ns() // 1000:x}"
    return f"{'' if may_lead else FOLLOWER}{order}{secrets.token_hex(2)}"


def heartbeats_folder(run_id: str) -> str:
    return f"runs/{run_id}/pulses"


def read_heartbeats(storage: Storage, run_id: str) -> dict[str, Heartbeat]:
    """Each node's latest."""
    listed = storage.list(heartbeats_folder(run_id))
    found = filter(None, map(Heartbeat.from_name, listed, listed.values()))
    return {beat.node: beat for beat in sorted(found, key=lambda beat: beat.segments)}


class Membership:
    """Silence counts only over rounds in which the storage has worked, and on this node's clock."""

    def __init__(self, own: Heartbeat, within: str | None = None) -> None:
        self.heartbeats: dict[str, Heartbeat] = {}
        self.kill: str | None = None  # the reason that another node gave
        self.alarms = 0  # that other nodes have raised since this one first saw them
        self._node, self._launch, self._within = own.node, own.launch, within
        self._silence: dict[str, float] = {}
        self._updated_at: float | None = None

    def update(self, listed: Mapping[str, Heartbeat], now: float) -> None:
        is_first = self._updated_at is None
        elapsed = min(0.0 if self._updated_at is None else now - self._updated_at, _MAX_ROUND_S)
        newest = max((heartbeat.stored_at for heartbeat in listed.values()), default=0.0)
        heartbeats = dict(self.heartbeats)  # a copy, since other threads read it
        silence = {node: seconds + elapsed for node, seconds in self._silence.items()}
        for node, heartbeat in listed.items():
            known = heartbeats.get(node)
            if known is not None and heartbeat.segments <= known.segments:
                continue
            heartbeats[node] = heartbeat
            silence[node] = newest - heartbeat.stored_at if is_first else 0.0
            if node != self._node and (heartbeat.launch == self._launch or node == self._within):
                self.kill = self.kill or heartbeat.kill or None
                self.alarms += heartbeat.alarms - (known or heartbeat).alarms
        self.heartbeats, self._silence, self._updated_at = heartbeats, silence, now

    @property
    def leader(self) -> str | None:
        present = (node for node, beat in self.heartbeats.items() if beat.stage is not Stage.GONE)
        heard = [node for node in present if self._silence.get(node, 0.0) < QUIET_S]
        return min((n for n in (*heard, self._node) if not n.startswith(FOLLOWER)), default=None)

    @property
    def has_followers(self) -> bool:
        return any(node.startswith(FOLLOWER) for node in self.running())

    def running(self) -> dict[str, float]:
        """The other nodes whose job has not ended, each with the seconds of its silence."""
        return {
            node: self._silence.get(node, 0.0)
            for node, heartbeat in self.heartbeats.items()
            if heartbeat.stage is Stage.RUNNING and node != self._node
        }
