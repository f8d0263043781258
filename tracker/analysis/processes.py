"""Keeps the state of a run's processes current: who they are, how far they are, who has ended."""

import socket

import psutil

from tracker.analysis.state import Attempt, Node, Place, Process, RunState
from tracker.analysis.steps import Step, Table
from tracker.runners.probe import events

# A process in a container can share this host's name and not be seen from it; its log still grows.
SILENT_BEFORE_LOOKING_S = 3.0
# Of a process on another host nothing is known but its silence.
SILENT_BEFORE_LOST_S = 600.0
_START_SLACK_S = 5.0
_MAX_TABLES = 64


class ProcessTable:
    def __init__(self) -> None:
        self.run = RunState()
        self.run.attempts[0] = Attempt(0, self.run)
        self.processes: dict[str, Process] = {}
        self._handed_over: set[str] = set()  # logs whose writer went on in another
        self._by_pid: dict[Place, Process] = {}
        self._exit_codes: dict[Place, int] = {}  # as a launcher gave them
        self._tables: dict[object, Table] = {}

    def add(self, log: str, event: events.ProcessEvent) -> Process:
        node = self._node(event.node or "")
        process = self.processes[log] = Process(
            log=log,
            role=event.role,
            host=event.host,
            pid=event.pid,
            parent=event.parent,
            started=event.time,
            rank=event.rank,
            attempt=event.attempt or 0,
            world_size=event.world_size or 1,
            group=(event.rank or 0) if event.worker else 0,
            node=node,
        )
        known = self._by_pid.setdefault(process.place, process)
        if (process.started, process.rank is not None) > (known.started, known.rank is not None):
            self._by_pid[process.place] = process
        if process.rank is not None:
            attempts = self.run.attempts
            attempt = attempts.setdefault(process.attempt, Attempt(process.attempt, self.run))
            attempt.add(process.rank, process)
            node.has_ranks = True
        elif process.role == "supervisor":
            node.supervisor, node.launch = process, event.launch or 0
            node.within, node.expected = event.within, event.nodes or 0
            node.is_shipped = event.shipped
        else:
            self.run.drivers.append(process)
        return process

    def members(self) -> list[Process]:
        """The job's processes, in order. A driver that has become a rank is listed once."""
        members = [
            process
            for log, process in self.processes.items()
            if process.role != "supervisor"
            and (process.rank is not None or log not in self._handed_over)
        ]
        return sorted(members, key=lambda p: (p.attempt, -1 if p.rank is None else p.rank, p.log))

    def _node(self, key: str) -> Node:
        return self.run.nodes.setdefault(key, Node(key))

    def see(self, process: Process, event: events.Event) -> Step | None:
        """Apply an event, and return it as a step if it is one."""
        node = process.node
        match event:
            case events.StepEvent() if process.rank is not None:
                return self._step(process, process.rank, event)
            case events.CheckpointEvent() | events.RenamedEvent() | events.ResumedEvent():
                if process.rank is not None:
                    self.run.attempts[process.attempt].job_step.see_checkpoint(event)
            case events.ParametersEvent():
                process.table, process.device = self._table(event), event.device
            case events.CopyEvent() if process.runs_model_since is None:
                process.runs_model_since, process.device = (
                    event.time,
                    process.device or event.device,
                )
            case events.SettingsEvent():
                # A new dict: the steps that wait for the other ranks keep the old one.
                process.settings = process.settings | {event.optimizer: event.groups}
            case events.ExitEvent():
                process.ended, process.was_dismissed = True, event.dismissed
                process.exit_code = None if event.code is None else int(event.code)  # may be True
            case events.ExceptionEvent():
                for child in event.children:
                    self._exit_codes[process.beside(child.pid)] = child.code
            case events.HandoverEvent():
                process.ended = True
                self._handed_over.add(process.log)
            case events.ReapedEvent() if gone := self._by_pid.get(process.beside(event.pid)):
                if not gone.was_dismissed:
                    gone.ended = True
                    gone.exit_code = gone.exit_code if event.code is None else event.code
            case events.SignalEvent():
                node.signals.append(event)
            case events.KillEvent():
                node.kill = node.kill or event
            case events.EndedEvent():
                process.ended, node.ended = True, event
            case events.NodeHeartbeatEvent():
                node.heartbeats, node.is_cut_off = (node.heartbeats[1], event.time), event.cut_off
            case events.VanishedEvent():
                other = self._node(event.node)
                other.given_up_after = max(other.given_up_after, event.after)
        return None

    def _step(self, process: Process, rank: int, event: events.StepEvent) -> Step:
        last, marks = process.last_step, None
        if event.gradients_digest is not None and last and last.number == event.step - 1:
            marks = last.packed_gradients
        step = process.last_step = Step(rank, event, process.table, process.settings, marks)
        if step.number:
            process.count.see(event)
            process.losses.see(step, process.count.steps)
        self.run.attempts[process.attempt].job_step.see_step(rank, process.count, event)
        return step

    def _table(self, event: events.ParametersEvent) -> Table:
        """Replicas describe the same parameters, and a thousand ranks can share one table."""
        table = Table.from_event(event)
        key = table.common, table.rows.offsets_json, *map(id, table.groups)
        table = self._tables.setdefault(key, table)
        if len(self._tables) > _MAX_TABLES:
            del self._tables[next(iter(self._tables))]
        return table

    def refresh(self, now: float) -> None:
        """Once all that was written has been seen: where attempts began, and if the run is over."""
        run, latest = self.run, set(self.run.latest_launch)
        # A launcher may reap a rank before the supervisor has read how it ended.
        for place, code in self._exit_codes.items():
            if (gone := self._by_pid.get(place)) and not gone.was_dismissed:
                gone.exit_code = code
        counts = [attempt.job_step for _, attempt in sorted(run.attempts.items())]
        for index, count in enumerate(counts):
            count.place(counts[:index])
        supervisors = (n.supervisor for n in latest if n.supervisor and not n.has_vanished)
        if any(not (one.ended or _is_gone(one, now)) for one in supervisors):
            run.over = False
            return
        left = [process for process in self.processes.values() if _may_go_on(process, latest)]
        for process in left:
            process.ended = _is_gone(process, now)
        run.over = bool(self.processes) and all(
            p.ended or (_is_remote(p) and now - p.heard_at > SILENT_BEFORE_LOST_S) for p in left
        )


def system_status(process: Process) -> str:
    """psutil's status of a process of this host. One whose pid was given to another is gone."""
    found = psutil.Process(process.pid)
    if found.create_time() > process.started + _START_SLACK_S:
        raise psutil.NoSuchProcess(process.pid)
    return found.status()


def _may_go_on(process: Process, latest: set[Node]) -> bool:
    node = process.node
    if process.ended or node.has_vanished or (node.supervisor and node not in latest):
        return False
    # A script can resume a run long after its supervisor has ended it.
    return node.ended is None or (not node.key and process.started > node.ended.time)


def _is_remote(process: Process) -> bool:
    """A shipped log may still be on its way when its process has gone, on this host too."""
    node = process.node
    is_shipped = node.is_shipped if node.supervisor else bool(node.key)
    return is_shipped or process.host != socket.gethostname()


def _is_gone(process: Process, now: float) -> bool:
    silence = now - process.heard_at
    if _is_remote(process):
        return process.role == "supervisor" and silence > SILENT_BEFORE_LOST_S
    if silence < SILENT_BEFORE_LOOKING_S:
        return False
    try:
        return system_status(process) == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except psutil.Error:
        return False
