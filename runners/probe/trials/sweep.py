"""The marker files by which the processes of one command agree on its trials.

They lie in a hidden folder beside the command's first run, so deleting a run disturbs none of them.
A trial's label is its series and its number in it. Each launch of a run has a series, and so has
each task of an `srun` that trains by itself, and each run that a script opens beside another.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from typing import NamedTuple

from .. import variables
from ..attempts import agree
from ..events import ExitEvent, HandoverEvent
from ..process_log import parse

LABEL = re.compile(r"[0-9]{1,9}(\.task[0-9]{1,9}|\.side[0-9a-f]{16})?\.[0-9]{1,9}")
_ENDING = re.compile(rb'^(\{"crc":"\w{8}","type":"(exit|handover)".*\})$', re.MULTILINE)
_LAST_BYTES = 16 << 10


class SweepSettings(NamedTuple):
    """What the supervisor tells the job."""

    first: list[str]  # the first run's folder: the spool, and for who cannot see that the real one
    launch: int
    name: str  # of the first run
    task: int = 0  # of an `srun`
    apart: bool = False  # the tasks cannot be one job, since each is a torchrun for one node

    def encoded(self) -> str:
        # Some launchers pass the environment through a shell, which would strip JSON's quotes.
        return json.dumps(self._asdict()).encode().hex()

    @classmethod
    def from_environment(cls) -> SweepSettings:
        return cls(**json.loads(bytes.fromhex(os.environ[variables.SWEEP])))


class TrialNote(NamedTuple):
    """What the process that last took up a trial tells those that start later."""

    host: str = ""
    pid: int = 0
    command: tuple[int, ...] = ()
    declared: bool = False  # a process has called `init` in it
    id: str | None = None  # as given to that
    began: float | None = None  # when its first model was first updated
    saved_at: float | None = None  # these two are of its last `NewModel`
    settings: str = ""


def marks_of(first: str) -> str:
    home, run_id = os.path.split(first)
    return os.path.join(home, f".trials-{run_id}")


def folder_of(first: str, label: str) -> str:
    """Every node works out the same id, and it looks like any other."""
    _, *task, number = label.split(".")
    if number == "1":  # a later launch adds an attempt to it
        if not task:
            return first
        label = task[0]
    home, run_id = os.path.split(first)
    return os.path.join(home, hashlib.sha256(f"{run_id}/{label}".encode()).hexdigest()[:10])


def side_label(launch: int, key: str) -> str:
    return f"{launch}.side{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}.1"


def is_side(label: str) -> bool:
    return ".side" in label


def name_of(first: str, label: str) -> str:
    _, *task, number = label.split(".")
    return "-".join([first, *task, *[number] * (number != "1")])


def ending_of(log: str) -> ExitEvent | HandoverEvent | None:
    """The `exit` or `handover` event near a log's end."""
    with contextlib.suppress(OSError, ValueError, IndexError), open(log, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_BYTES))
        line, kind = _ENDING.findall(file.read())[-1]
        return parse(ExitEvent, line) if kind == b"exit" else HandoverEvent()
    return None


class Sweep:
    """Its methods raise OSError where marks cannot be made."""

    def __init__(self, first: str) -> None:
        self.first, self.marks = first, marks_of(first)

    def latest(self, series: str) -> str | None:
        start = f"claim-{series}."
        ends = (name[len(start) :] for name in os.listdir(self.marks) if name.startswith(start))
        numbers = [int(end) for end in ends if end.isdigit()]
        return f"{series}.{max(numbers)}" if numbers else None

    def label_of(self, run_id: str) -> str | None:
        """Of the side run that has this id."""
        opened = filter(is_side, filter(LABEL.fullmatch, os.listdir(self.marks)))
        ids = {os.path.basename(folder_of(self.first, label)): label for label in opened}
        return ids.get(run_id)

    def claim(self, series: str, key: str, number: int) -> str | None:
        """That trial's label, unless it belongs to another key."""
        label = f"{series}.{number}"
        return label if self.agree(f"claim-{label}", key) == key else None

    def claim_next(self, series: str, key: str) -> str:
        """Ranks that give the same key get the same trial."""
        number = int((self.latest(series) or ".1").rpartition(".")[2])
        while (label := self.claim(series, key, number)) is None:
            number += 1
        return label

    def open(self, label: str) -> str:
        """The trial's folder, made known to the supervisor."""
        folder = folder_of(self.first, label)
        if folder != self.first:
            os.makedirs(folder, exist_ok=True)
            self.agree(label, "open")
        return folder

    def agree(self, name: str, proposal: str) -> str:
        return agree(os.path.join(self.marks, name), proposal)

    def agreed(self, name: str) -> str | None:
        try:
            return os.readlink(os.path.join(self.marks, name))
        except FileNotFoundError:
            return None

    def has_agreed(self, name: str) -> bool:
        """Cheap enough for every step: a missing mark raises nothing."""
        return os.access(f"{self.marks}{os.sep}{name}", os.F_OK, follow_symlinks=False)

    def note(self, label: str, note: TrialNote) -> None:
        path = os.path.join(self.marks, f"note-{label}")
        with open(f"{path}.{os.getpid()}", "w") as file:
            json.dump(note._asdict(), file)
        os.replace(file.name, path)

    def noted(self, label: str) -> TrialNote | None:
        path = os.path.join(self.marks, f"note-{label}")
        with contextlib.suppress(FileNotFoundError, ValueError), open(path) as file:
            return TrialNote(**json.load(file))
        return None
