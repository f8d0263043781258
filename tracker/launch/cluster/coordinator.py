"""A supervisor's dealings with the other nodes of its run, none of which the job waits for.

Every node ships its spool. The leader also fetches the others' logs, detects, and decides a kill.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from tracker.analysis import phrases
from tracker.launch.cluster.membership import (
    FOLLOWER,
    HEARTBEAT_S,
    QUIET_S,
    Heartbeat,
    Membership,
    Stage,
    read_heartbeats,
)
from tracker.launch.cluster.segments import SpoolCopier
from tracker.launch.cluster.shipping import Shipper, fetch
from tracker.launch.options import Options
from tracker.launch.supervisor_log import SupervisorLog
from tracker.launch.tasks import Task, Warn
from tracker.logs.folder import RunFolder
from tracker.logs.trials import later_trials
from tracker.runners.probe.events import NodeHeartbeatEvent, WarningEvent
from tracker.runners.probe.variables import DETAIL_WANTED
from tracker.runners.process.job import Job

_TICK_S = 0.25
_MAX_HEARTBEAT_S = 8.0
_NODES_A_SECOND = 16  # in a larger run each node ships less often
_VANISHED_S = 120.0  # of silence
_HURRY_S = 120.0  # after a signal, when the node may go at any moment
_STORAGE_WAIT_S, _NODES_WAIT_S, _WAIT_AFTER_SIGNAL_S = 120.0, 10.0, 10.0  # once the job has ended
_OUTAGE_WARNING_S = 10.0
_STALLED_S = 30.0
_MAX_COPIES = 4  # in a run of no more nodes, every node's data folder gets all of it


class Coordinator:
    def __init__(self, job: Job, log: SupervisorLog, options: Options, warn: Warn) -> None:
        node = log.node
        assert node is not None and node.spool is not None
        self.node, self._job, self._log, self._options, self._warn = node, job, log, options, warn
        self._storage, self._spool, self._folder = node.storage, node.spool, log.first.folder
        # The nodes ship into the data folder itself.
        self.shares_folder = node.storage.address == str(self._folder.path.parents[1])
        self.membership = Membership(node.first_heartbeat, node.within)
        self._shipper = Shipper(node.storage, node.spool.folder, node.first_heartbeat)
        self._copier = SpoolCopier(node.spool.folder, self._folder)
        self._copying, self._fetching = threading.Lock(), threading.Lock()
        self._stage = Stage.RUNNING
        self._shipped_stage: Stage | None = None
        self._fetched: object = None  # the heartbeats that were last acted on
        self._alarms = self._alarms_heeded = 0
        self._wanted_at, self._due = self._detail_wanted_at(), 0.0
        self._failing_since: float | None = None
        self._busy_since: float | None = None
        self._has_joined = self._has_copied = self._has_warned = self._has_waited = False
        self._outlasted_by: str | None = None  # the leader, if it was there when this job ended
        self._tasks = [
            Task("shipping the logs", warn).start(self._ship_timed, every=_TICK_S),
            Task("timing the storage", warn).start(self._notice_stall, every=1.0),
            Task("fetching the logs", warn).start(self._fetch_if_leading, every=_TICK_S),
        ]

    @property
    def leads(self) -> bool:
        return self._has_joined and self.membership.leader == self.node.key

    @property
    def acts_on_end(self) -> bool:
        """A node that took over from a leader which had seen all of the run would do so twice."""
        earlier = self.membership.heartbeats.get(self._outlasted_by or "")
        return self.leads and not (earlier and earlier.stage is Stage.GONE)

    def silent_nodes(self) -> list[str]:
        # Once srun has ended, so have its tasks.
        after_the_job = _MAX_HEARTBEAT_S if self.node.launcher.starts_tasks else QUIET_S
        longest = after_the_job if self._has_waited else _VANISHED_S
        return [node for node, silence in self.membership.running().items() if silence >= longest]

    def copy_own_logs(self) -> None:
        """Into the data folder, which does not depend on the storage."""
        with self._copying:
            self._has_copied = True
            self._copier.catch_up()

    def fetch_tasks(self) -> bool:
        """Once an `srun` has ended, its tasks have shipped all. Whether that has been fetched."""
        if not self.node.launcher.starts_tasks or self._failing_since is not None:
            return False
        with contextlib.suppress(OSError):
            self._fetch(read_heartbeats(self._storage, self._folder.id))
            return True
        return False

    def gather(self) -> bool:
        """Once the job has ended: whether this node brings the whole run into its data folder."""
        self._stage = Stage.ENDED
        if self.membership.leader in self.membership.running():
            self._outlasted_by = self.membership.leader
        is_shipped = self._await_shipment()
        if not self.leads:  # so the leader is still there to hear of this end
            self._outlasted_by = self.membership.leader
        if not self._wants_a_copy():
            return False
        began = time.monotonic()
        while is_shipped and self._others_are_ending(began):
            self._job.linger(_TICK_S)
        self._has_waited = True
        if not self._wants_a_copy():
            return False
        if is_shipped:
            Task("fetching the logs", self._warn).run(
                lambda: self._fetch(self.membership.heartbeats)
            )
        return True

    def leave(self) -> None:
        """Ship the rest. The spool goes only once all of it is elsewhere."""
        has_given_up, self._stage = self._failing_since is not None, Stage.GONE
        is_safe = not self._has_logs() or (not has_given_up and self._await_shipment())
        for task in self._tasks:
            task.stop()
        try:
            for spooled in _with_trials(self._spool.folder):
                if spooled.files.is_dir():
                    target = self._folder.path.with_name(spooled.id) / "files"
                    shutil.copytree(spooled.files, target, dirs_exist_ok=True)
        except OSError:
            is_safe = False
        # The leader may have left before this node's last shipment.
        if not is_safe or (self.shares_folder and self._has_logs()):
            Task("copying the logs", self._warn).run(self._copy_at_last)
        if is_safe:
            self._spool.remove()
            return
        self._spool.release()
        self._warn(
            f"this node's logs are in {self._folder.path}, but not all are in "
            f"{self._storage.address}. Run `tracker sync` here to ship the rest."
        )

    def _copy_at_last(self) -> None:
        self.copy_own_logs()
        if self.node.is_alone and self._shipped_stage is Stage.GONE:  # no one needs a second copy
            for name in ("pulses", "parcels"):
                shutil.rmtree(self._folder.path / name, ignore_errors=True)

    def _ship_timed(self) -> None:
        self._busy_since = began = time.monotonic()
        try:
            self._ship_if_due()
        finally:
            self._busy_since = None
        seconds = time.monotonic() - began
        if seconds >= _STALLED_S and self.leads and self.shares_folder:
            stall = f"{phrases.duration(seconds)}, while the data folder did not answer"
            self._log.write(WarningEvent(message=f"hangs for {stall}."))

    def _notice_stall(self) -> None:
        """A network file system gives no error: it keeps its caller waiting."""
        since = self._busy_since
        if since and time.monotonic() - since >= _STALLED_S:
            self._warn_of_outage(f"{self._storage.address} does not answer.")

    def _warn_of_outage(self, cause: str) -> None:
        has_warned, self._has_warned = self._has_warned, True
        if not has_warned and self.membership.leader == self.node.key:
            self._warn(f"{cause} The logs wait on each node.")

    def _has_logs(self) -> bool:
        """A supervisor that a Python started stays unknown until its job shows that it trains."""
        spool = self._spool.folder
        return not self._options.is_automatic or len(spool.logs()) > 1 or bool(later_trials(spool))

    def _ship_if_due(self) -> None:
        now, interrupted_at = time.monotonic(), self._job.interrupted_at
        in_a_hurry = interrupted_at is not None and now - interrupted_at < _HURRY_S
        kill = "" if self.membership.kill else self._job.killed_for or ""
        stage, heartbeat = self._stage, self._shipper.heartbeat
        is_urgent = in_a_hurry or kill != heartbeat.kill or stage is not self._shipped_stage
        is_due = now >= self._due or (is_urgent and self._failing_since is None)
        if not is_due or self._shipped_stage is Stage.GONE or not self._has_logs():
            return
        pause = max(HEARTBEAT_S, len(self.membership.heartbeats) / _NODES_A_SECOND)
        self._due = now + min(pause, _MAX_HEARTBEAT_S)
        if self.leads and (wanted_at := self._detail_wanted_at()) != self._wanted_at:
            self._wanted_at, self._alarms = wanted_at, self._alarms + 1
        # A heartbeat says that silent ranks wrote nothing, which is not so if the spool is full.
        if not (self._spool.folder.cut_logs() or self._spool.folder.takes_no_more()):
            self._log.write(NodeHeartbeatEvent(cut_off=self._failing_since is not None))
        try:
            self._shipper.ship(stage=stage, kill=kill, alarms=self._alarms)
            heartbeats = read_heartbeats(self._storage, self._folder.id)
            self.membership.update(heartbeats, time.monotonic())
        except OSError as error:
            self._failing_since = self._failing_since or now
            if time.monotonic() - self._failing_since >= _OUTAGE_WARNING_S:
                self._warn_of_outage(self._storage.describe_error(error))
        else:
            self._after_shipment(stage)
        self._has_joined = True

    def _after_shipment(self, stage: Stage) -> None:
        if self._has_warned and self._failing_since and self.leads:
            outage = phrases.duration(time.monotonic() - self._failing_since)
            self._warn(f"{self._storage.address} is back after {outage}.")
        self._failing_since, self._has_warned, self._shipped_stage = None, False, stage
        if self.node.launcher.starts_tasks:
            self._job.has_remote_tasks = self.membership.has_followers
        if self.membership.kill:
            self._job.kill(self.membership.kill)
        if (alarms := self._alarms + self.membership.alarms) != self._alarms_heeded:
            self._alarms_heeded = alarms
            for folder in _with_trials(self._spool.folder):
                folder.ask_for_detail()

    def _detail_wanted_at(self) -> float:
        latest = 0.0
        for folder in _with_trials(self._folder):
            with contextlib.suppress(OSError):
                latest = max(latest, (folder.path / DETAIL_WANTED).stat().st_mtime)
        return latest

    def _fetch_if_leading(self) -> None:
        heartbeats = self.membership.heartbeats
        if self.leads and self._failing_since is None and heartbeats is not self._fetched:
            self._fetched = heartbeats
            # What cannot be had now is late, which the assessment says.
            with contextlib.suppress(OSError):
                self._fetch(heartbeats)

    def _fetch(self, heartbeats: Mapping[str, Heartbeat]) -> None:
        others = [beat for beat in heartbeats.values() if beat.node != self.node.key]
        with self._fetching:
            fetch(self._storage, self._folder, others)

    def _wants_a_copy(self) -> bool:
        if self.leads:
            return True
        if not self._has_joined or self.node.key.startswith(FOLLOWER) or self.shares_folder:
            return False
        if self._has_copied:
            return True
        nodes = sum(beat.launch == self.node.launch for beat in self.membership.heartbeats.values())
        # If this node's log is there already, so is the leader, which shares the folder.
        own = self._folder.path / Path(self._log.first.log.path).name
        return nodes <= _MAX_COPIES and not own.exists()

    def _await_shipment(self) -> bool:
        """Of everything written so far, with the present stage."""
        began = time.monotonic()
        while self._has_logs() and self._shipped_stage is not self._stage:
            if self._is_out_of_time(began, _STORAGE_WAIT_S):
                return False
            self._job.linger(_TICK_S / 10)
        return True

    def _others_are_ending(self, began: float) -> bool:
        """A node that is heard from may go on for long. One that is not may have vanished."""
        silences = [one for one in self.membership.running().values() if one < QUIET_S]
        if not silences or self._is_out_of_time(began, 2 * QUIET_S):
            return False
        return time.monotonic() - began < _NODES_WAIT_S or max(silences) > _MAX_HEARTBEAT_S

    def _is_out_of_time(self, began: float, longest: float) -> bool:
        now, interrupted_at = time.monotonic(), self._job.interrupted_at
        if interrupted_at is not None and began - interrupted_at < _HURRY_S:
            longest = _WAIT_AFTER_SIGNAL_S
        return now - began > longest


def _with_trials(first: RunFolder) -> list[RunFolder]:
    return [first, *later_trials(first).values()]
