"""Assigns a supervisor to its run, to one launch of that run, and to a place among the nodes."""

import json
import os
import re
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tracker.launch.cluster.launchers import Launcher, Rendezvous, Slurm
from tracker.launch.cluster.membership import (
    HEARTBEAT_S,
    QUIET_S,
    Heartbeat,
    Stage,
    new_node_key,
    read_heartbeats,
)
from tracker.launch.cluster.shipping import Spool
from tracker.launch.options import Options
from tracker.launch.tasks import Warn
from tracker.logs.folder import DataFolder, RunFolder
from tracker.logs.reader import refuse_newer, writer_of
from tracker.logs.run_ids import digest, launches_folder, run_id_at
from tracker.runners.probe import variables
from tracker.runners.probe.events import ProcessEvent
from tracker.runners.process.injection import supervisor_command
from tracker.storage import Folder, Storage, open_storage, permanent_error

_DAY_S = 86_400
_TICKET = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)\.([0-9a-f]+)\.([0-9a-f]+)\.([0-9a-f]+)")


@dataclass
class Node:
    key: str
    launcher: Launcher
    within: str | None  # the key of the supervisor around this task's `srun`
    run_id: str
    step: str  # shared by the nodes of a launch; empty where they must find each other
    storage: Storage
    launch: int = 0
    first_attempt: int = 0
    spool: Spool | None = None  # None where the ranks write straight into the data folder
    is_alone: bool = False  # it has a spool only because the data folder is remote

    @property
    def writer(self) -> ProcessEvent:
        """The first line of the supervisor's log."""
        return ProcessEvent(
            role="supervisor",
            node=self.key,
            launch=self.launch,
            shipped=self.spool is not None,
            nodes=self.launcher.nodes or None,
            within=self.within,
        )

    @property
    def first_heartbeat(self) -> Heartbeat:
        return Heartbeat(self.key, self.launch, self.step, attempts=self.first_attempt)

    def variables(self, folder: RunFolder) -> dict[str, str]:
        """For the job's environment."""
        told = {variables.NODE: self.key, variables.FIRST_ATTEMPT: str(self.first_attempt)}
        if self.is_alone:  # its command may yet start ranks on other hosts, as mpirun does
            told[variables.SHARED_FOLDER] = str(folder.path)
        if self.launcher.starts_tasks:  # each then starts a supervisor on its own node
            outer = {
                "supervisor": supervisor_command(),
                "step": os.environ.get("SLURM_STEP_ID"),
                "node": self.key,
                "storage": self.storage.address,
                "folder": str(folder.path),
            }
            told[variables.RELAY] = json.dumps(outer)
        return told


def assign_node(
    launcher: Launcher,
    name: str,
    options: Options,
    data: DataFolder,
    warn: Warn,
    data_is_remote: bool = False,
) -> Node:
    if options.run_id:
        refuse_newer(data.run(options.run_id))
    storage = open_storage(options.storage) if options.storage else Folder(str(data.path))
    slurm, step = launcher.slurm, secrets.token_hex(5)
    if slurm and launcher.is_one_of_tasks:
        step = _step_key(slurm, name)
    key = new_node_key(launcher.position, may_lead=options.within is None)
    node = Node(key, launcher, options.within, options.run_id or step, step, storage)
    may_have_peers = options.run_id and not (launcher.starts_tasks or launcher.is_single_node)
    if (launcher.rendezvous or may_have_peers) and not launcher.is_one_of_tasks:
        node.step = ""
    try:
        if options.storage:  # a node that misses the others now is a run of its own
            storage = open_storage(options.storage, retrying=True)
        peers = _Peers(storage, launcher.rendezvous)
        if slurm and node.step:
            run_id, node.step = _run_in_slurm_job(storage, slurm, name, launcher)
            node.run_id = options.run_id or run_id
        elif launcher.rendezvous and not options.run_id:
            day = peers.now and peers.now // _DAY_S
            node.run_id = run_id_at(storage, launcher.rendezvous.name, day, peers.may_join_run)
        _number_launch(node, read_heartbeats(storage, node.run_id), data, peers)
    except OSError as error:
        if not options.storage:
            raise data.unwritable(error) from error
        if refused := permanent_error(storage, error):
            raise refused from error
        warn(f"{storage.describe_error(error)} {_without_storage(options, launcher)}")
        _number_launch(node, {}, data, None)
        if slurm and options.run_id:
            node.launch = max(node.launch, slurm.restarts)
            node.first_attempt = max(node.first_attempt, slurm.restarts)
    is_shipped = options.run_id or options.storage or launcher.spans_nodes
    if is_shipped or data_is_remote:
        node.spool = Spool.create(node.run_id, node.storage, node.first_heartbeat)
        node.is_alone = not is_shipped
    return node


def _without_storage(options: Options, launcher: Launcher) -> str:
    if not options.run_id and launcher.rendezvous and not launcher.is_one_of_tasks:
        return "This node cannot find the others, and is a run of its own; --id avoids that."
    if not options.run_id and launcher.slurm and launcher.slurm.restarts:
        return "The run from before the requeue cannot be found, so this is a new one."
    return "The logs wait on this node until it is back."


class _Peers:
    """Judges by their heartbeats whether the nodes of a launch belong with one that starts now."""

    def __init__(self, storage: Storage, rendezvous: Rendezvous | None) -> None:
        self._storage, self._rendezvous, self.now = storage, rendezvous, storage.now()
        self._live_runs: set[str] = set()

    def may_join_run(self, run_id: str, began: float) -> bool:
        launch = read_heartbeats(self._storage, run_id).values()
        return self.may_join(run_id, launch) if launch else self._is_fresh(began)

    def may_join(self, run_id: str, launch: Collection[Heartbeat]) -> bool:
        running = [node for node in launch if node.stage is Stage.RUNNING]
        is_heard = any(self._is_fresh(node.stored_at) for node in running)
        if not is_heard or any(node.kill for node in launch):
            return False
        rendezvous = self._rendezvous
        if rendezvous is not None and rendezvous.is_elastic:
            return self._still_beats(run_id, running)
        if len(running) < len(launch):
            return False
        if rendezvous is None:
            return self._still_beats(run_id, running)
        is_taken = any(node.position == rendezvous.position for node in launch)
        return len(launch) < rendezvous.nodes and not is_taken

    def _is_fresh(self, stored_at: float) -> bool:
        return self.now is None or self.now - stored_at < QUIET_S

    def _still_beats(self, run_id: str, nodes: Collection[Heartbeat]) -> bool:
        """A pod that was killed is started again within seconds, while its heartbeat is fresh."""
        deadline = time.monotonic() + 4 * HEARTBEAT_S
        while run_id not in self._live_runs and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_S / 8)
            later = read_heartbeats(self._storage, run_id)
            moved = (later[n.node] for n in nodes if later.get(n.node, n).segments > n.segments)
            if any(node.stage is Stage.RUNNING for node in moved):
                self._live_runs.add(run_id)
        return run_id in self._live_runs


def _number_launch(
    node: Node, heartbeats: Mapping[str, Heartbeat], data: DataFolder, peers: _Peers | None
) -> None:
    """Set the number of the node's launch, and of the attempts that earlier launches made."""
    writers = filter(None, map(writer_of, data.run(node.run_id).logs()))
    unshipped, beats = [one for one in writers if one.node not in heartbeats], heartbeats.values()
    launches = [one.launch or 0 for one in unshipped if one.role == "supervisor"]
    last = max([-1, *launches, *(beat.launch for beat in beats)])
    if node.step:
        node.launch = next((beat.launch for beat in beats if beat.step == node.step), last + 1)
    else:
        others = [beat for beat in beats if beat.launch == last and beat.node != node.within]
        node.launch = last if peers and peers.may_join(node.run_id, others) else last + 1
    attempts = [beat.attempts for beat in beats if beat.launch < node.launch]
    attempts += [one.attempt + 1 for one in unshipped if one.attempt is not None]
    node.first_attempt = max(attempts, default=0)


class _Ticket(NamedTuple):
    """One `tracker run` in a Slurm job, as the name of an empty file."""

    restarts: int
    number: int  # among those of its task since the job last started
    task: int
    step: str
    arguments: str
    run_id: str


def _step_key(slurm: Slurm, name: str, nth: int = 0) -> str:
    """Stands for the `nth` job of this name that the tasks of a step run together."""
    return digest(slurm.job, slurm.restarts, slurm.step, name, nth)


def _run_in_slurm_job(
    storage: Storage, slurm: Slurm, name: str, launcher: Launcher
) -> tuple[str, str]:
    """The run's id and the step's key. Slurm names the launch, so only a requeue needs a look."""
    is_shared, arguments = launcher.is_one_of_tasks, digest(launcher.script)
    folder = launches_folder(slurm.job, name, None if is_shared else slurm.task)
    found = filter(None, map(_TICKET.fullmatch, storage.list(folder)))
    tickets = sorted(_Ticket(int(m[1]), int(m[2]), int(m[3]), m[4], m[5], m[6]) for m in found)
    own = [t.step for t in tickets if (t.restarts, t.task) == (slurm.restarts, slurm.task)]
    steps = map(partial(_step_key, slurm, name), range(len(own) + 1))
    step = next(one for one in steps if one not in own) if is_shared else secrets.token_hex(5)

    taken = {t.run_id for t in tickets if t.restarts == slurm.restarts and t.step != step}
    earlier = [t for t in tickets if t.restarts < slurm.restarts]
    # A script often adds `--resume` the second time. Among several runs that could be any.
    is_only = len({ticket.run_id for ticket in earlier}) == 1
    requeued = (t.run_id for t in earlier if is_only or t.arguments == arguments)
    run_id = next((one for one in requeued if one not in taken), step)

    ticket = _Ticket(slurm.restarts, len(own), slurm.task, step, arguments, run_id)
    storage.put(f"{folder}/{'.'.join(map(str, ticket))}", b"")
    return run_id, step
