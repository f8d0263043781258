"""Gives the nodes of one job the same run id, and other jobs another.

Nodes that start at the same moment may not see each other's tickets, so each works the id out from
what earlier launches left, and all come to the same.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass

from tracker.launch.cluster.launchers import Rendezvous, Slurm
from tracker.launch.cluster.pulses import PULSE_S, Pulse, Stage, read_pulses
from tracker.launch.cluster.roll import QUIET_S
from tracker.storage import Storage

_DAY_S = 86_400
_NEXT_PULSE_S = 4 * PULSE_S
_TURN = re.compile(r"([0-9]+)\.([0-9a-f]+)")
_TICKET = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)\.([0-9a-f]+)\.([0-9a-f]+)\.([0-9a-f]+)")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


class Arrival:
    """A node that starts now, and looks for those that it belongs with."""

    def __init__(self, storage: Storage, rendezvous: Rendezvous | None) -> None:
        self._storage, self._rendezvous, self._now = storage, rendezvous, storage.now()
        self._alive: set[str] = set()  # runs

    def may_join(self, run_id: str, launch: Collection[Pulse]) -> bool:
        running = [pulse for pulse in launch if pulse.stage is Stage.RUNNING]
        if any(p.kill for p in launch) or not any(self._is_fresh(p.stored_at) for p in running):
            return False
        rendezvous = self._rendezvous
        if rendezvous is not None and rendezvous.is_elastic:
            return self._goes_on(run_id, running)
        if len(running) < len(launch):
            return False
        if rendezvous is None:
            return self._goes_on(run_id, running)
        is_taken = any(pulse.position == rendezvous.position for pulse in launch)
        return len(launch) < rendezvous.nodes and not is_taken

    def _is_fresh(self, stored_at: float) -> bool:
        return self._now is None or self._now - stored_at < QUIET_S

    def _goes_on(self, run_id: str, nodes: Collection[Pulse]) -> bool:
        """A pod that was killed is started again within seconds, while its pulse is still fresh."""
        deadline = time.monotonic() + _NEXT_PULSE_S
        while run_id not in self._alive and time.monotonic() < deadline:
            time.sleep(PULSE_S / 8)
            later = read_pulses(self._storage, run_id)
            moved = (later[p.node] for p in nodes if later.get(p.node, p).parcels > p.parcels)
            if any(pulse.stage is Stage.RUNNING for pulse in moved):
                self._alive.add(run_id)
        return run_id in self._alive

    def run_at(self, rendezvous: Rendezvous) -> str:
        """People use one rendezvous id for job after job, so each takes its turn under it."""
        folder, turn = f"launches/{digest(rendezvous.name)}", 0
        found = ((_TURN.fullmatch(name), at) for name, at in self._storage.list(folder).items())
        if turns := [(int(match[1]), match[2], at) for match, at in found if match]:
            turn, run_id, stored_at = max(turns)
            pulses = read_pulses(self._storage, run_id).values()
            if self.may_join(run_id, pulses) if pulses else self._is_fresh(stored_at):
                return run_id
            turn += 1
        # The day keeps ids apart from those of a storage that has since been emptied.
        run_id = digest(rendezvous.name, turn, self._now and self._now // _DAY_S)
        self._storage.put(f"{folder}/{turn}.{run_id}", b"")
        return run_id


@dataclass(frozen=True, order=True)
class _Ticket:
    """One `tracker run` in a Slurm job."""

    restarts: int
    number: int  # among those of its task since the job last started
    task: int
    step: str
    arguments: str
    run_id: str

    @property
    def name(self) -> str:
        return ".".join(map(str, vars(self).values()))


def step_of(slurm: Slurm, name: str, nth: int = 0) -> str:
    """Stands for the `nth` job of this name that the tasks of a step run together."""
    return digest(slurm.job, slurm.restarts, slurm.step, name, nth)


def by_slurm(
    storage: Storage, slurm: Slurm, name: str, arguments: object, together: bool
) -> tuple[str, str]:
    """The run's id and what stands for the step. `together`: the step's tasks are one job."""
    folder = f"launches/{digest(slurm.job, name, None if together else slurm.task)}"
    found = filter(None, map(_TICKET.fullmatch, storage.list(folder)))
    tickets = sorted(_Ticket(int(m[1]), int(m[2]), int(m[3]), m[4], m[5], m[6]) for m in found)
    own = [t.step for t in tickets if (t.restarts, t.task) == (slurm.restarts, slurm.task)]
    steps = (step_of(slurm, name, nth) for nth in range(len(own) + 1))
    step = next(one for one in steps if one not in own) if together else secrets.token_hex(5)
    run_id = _requeued(tickets, slurm.restarts, step, digest(arguments)) or step
    ticket = _Ticket(slurm.restarts, len(own), slurm.task, step, digest(arguments), run_id)
    storage.put(f"{folder}/{ticket.name}", b"")
    return run_id, step


def _requeued(tickets: list[_Ticket], restarts: int, step: str, arguments: str) -> str | None:
    """The run from before a requeue that this launch carries on."""
    taken = {t.run_id for t in tickets if t.restarts == restarts and t.step != step}
    earlier = [t for t in tickets if t.restarts < restarts]
    # A script often adds `--resume` the second time. Among several runs that could be any.
    is_only = len({ticket.run_id for ticket in earlier}) == 1
    fitting = (t.run_id for t in earlier if is_only or t.arguments == arguments)
    return next((run_id for run_id in fitting if run_id not in taken), None)
