"""Finds a supervisor's place: in which run, in which launch of it, and among which nodes."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tracker.launch.cluster import naming
from tracker.launch.cluster.launchers import Start
from tracker.launch.cluster.pulses import Pulse, new_key, read_pulses
from tracker.logs.folder import DataFolder
from tracker.logs.reader import header
from tracker.runners.probe import variables
from tracker.storage import Folder, Storage, open_storage, refusal


@dataclass(frozen=True)
class Wishes:
    run_id: str | None = None
    storage: str | None = None
    within: str | None = None  # the key of the supervisor around this task's `srun`
    spool: bool = False  # even if nothing else calls for one


@dataclass(frozen=True)
class Seat:
    run_id: str
    node: str
    storage: Storage | None  # None where the ranks write straight into the data folder
    nodes: int = 0  # in the launch, where that is known
    within: str | None = None
    relays: bool = False  # its command may start tasks on other nodes
    is_in_a_step: bool = False  # with other tasks of Slurm's, whose output is shown together
    is_solitary: bool = False  # it has a spool only because the data folder is remote
    step: str = ""
    launch: int = 0
    first_attempt: int = 0

    @property
    def identity(self) -> dict[str, Any]:
        """For the first line of the supervisor's log."""
        given = {"shipped": bool(self.storage), "nodes": self.nodes, "within": self.within}
        known = {name: value for name, value in given.items() if value}
        return {"node": self.node, "launch": self.launch, **known}

    @property
    def variables(self) -> dict[str, str]:
        return {variables.NODE: self.node, variables.FIRST_ATTEMPT: str(self.first_attempt)}

    @property
    def pulse(self) -> Pulse:
        return Pulse(self.node, self.launch, self.step, attempts=self.first_attempt)


def take_seat(
    start: Start, name: str, wishes: Wishes, data: DataFolder, warn: Callable[[str], None]
) -> Seat:
    is_shipped = bool(wishes.run_id or wishes.storage or start.spans_nodes)
    storage = open_storage(wishes.storage) if wishes.storage else Folder(str(data.path))
    step = secrets.token_hex(5)
    if start.slurm and start.together:
        step = naming.step_of(start.slurm, name)
    # Without a step, it looks for a launch that it can join.
    may_have_peers = start.rendezvous or (wishes.run_id and not (start.relays or start.is_alone))
    seat = Seat(
        run_id=wishes.run_id or step,
        node=new_key(start.position, follows=wishes.within is not None),
        storage=storage if is_shipped or wishes.spool else None,
        is_solitary=wishes.spool and not is_shipped,
        nodes=start.nodes,
        within=wishes.within,
        relays=start.relays,
        is_in_a_step=start.together,
        step="" if may_have_peers and not start.together else step,
    )
    if wishes.storage:
        storage = open_storage(wishes.storage, retrying=True)
    try:
        arrival = naming.Arrival(storage, start.rendezvous)
        if start.slurm and seat.step:
            run_id, step = naming.by_slurm(storage, start.slurm, name, start.script, start.together)
            seat = replace(seat, run_id=wishes.run_id or run_id, step=step)
        elif start.rendezvous and not wishes.run_id:
            seat = replace(seat, run_id=arrival.run_at(start.rendezvous))
        return _in_its_launch(seat, read_pulses(storage, seat.run_id), data, arrival)
    except OSError as error:
        if not wishes.storage:
            raise data.unwritable(error) from error
        if refused := refusal(storage, error):
            raise refused from error
        warn(f"{storage.trouble(error)} {_consequence(wishes, start)}")
    seat = _in_its_launch(seat, {}, data, None)
    least = start.slurm.restarts if start.slurm and wishes.run_id else 0
    return replace(
        seat, launch=max(seat.launch, least), first_attempt=max(seat.first_attempt, least)
    )


def _consequence(wishes: Wishes, start: Start) -> str:
    if not wishes.run_id and start.rendezvous and not start.together:
        return "This node cannot find the others, and is a run of its own; --id avoids that."
    if not wishes.run_id and start.slurm and start.slurm.restarts:
        return "The run from before the requeue cannot be found, so this is a new one."
    return "The logs wait on this node until it is back."


def _in_its_launch(
    seat: Seat, pulses: Mapping[str, Pulse], data: DataFolder, arrival: naming.Arrival | None
) -> Seat:
    """With the number of its launch, and of the attempts that earlier ones made."""
    headers = map(header, data.run(seat.run_id).logs())
    unshipped = [one for one in headers if one.get("node") not in pulses]
    launches = [one.get("launch", 0) for one in unshipped if one.get("role") == "supervisor"]
    last = max([-1, *launches, *(pulse.launch for pulse in pulses.values())])
    if seat.step:
        launch = next((p.launch for p in pulses.values() if p.step == seat.step), last + 1)
    else:
        peers = [p for p in pulses.values() if p.launch == last and p.node != seat.within]
        launch = last if arrival and arrival.may_join(seat.run_id, peers) else last + 1
    attempts = [pulse.attempts for pulse in pulses.values() if pulse.launch < launch]
    attempts += [one["attempt"] + 1 for one in unshipped if "attempt" in one]
    return replace(seat, launch=launch, first_attempt=max(attempts, default=0))
