"""A supervisor's dealings with the other nodes of its run, none of which the job waits for.

Every node ships its spool. One leads: it fetches the others' logs, detects, and decides a kill.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable

from tracker.analysis import phrases
from tracker.launch.chores import Chore, Errand
from tracker.launch.cluster.fetching import fetch
from tracker.launch.cluster.parcels import Gap, Tail, copy_news
from tracker.launch.cluster.pulses import FOLLOWER, PULSE_S, Stage, read_pulses
from tracker.launch.cluster.roll import QUIET_S, VANISHED_S, Roll
from tracker.launch.cluster.seats import Seat
from tracker.launch.cluster.shipping import Shipper
from tracker.launch.cluster.spools import Spool
from tracker.logs.folder import RunFolder
from tracker.logs.trials import later_trials
from tracker.runners.probe.log import Log
from tracker.runners.probe.variables import DETAIL_WANTED
from tracker.runners.process.job import Job

_TICK_S = 0.25
_SLOWEST_PULSE_S = 8.0
_NODES_A_SECOND = 16  # in a larger run each node ships less often
_HURRY_S = 120.0  # after a signal, when the node may go at any moment
_FOR_STORAGE_S = 120.0  # waits once the job has ended
_FOR_NODES_S = 10.0
_AFTER_SIGNAL_S = 10.0
_WORTH_TELLING_S = 10.0
_STALLED_S = 30.0
_MOST_COPIES = 4  # in a run this small, every node's data folder gets all of it


class Crew:
    def __init__(
        self,
        seat: Seat,
        spool: Spool,
        folder: RunFolder,
        log: Log,
        job: Job,
        warn: Callable[[str], None],
        is_unasked: bool,
    ) -> None:
        """An unasked supervisor stays unknown until its job shows that it trains."""
        assert seat.storage is not None
        self._storage, self._spool, self._folder = seat.storage, spool, folder
        self._node, self._log, self._job, self._warn = seat.node, log, job, warn
        self._relays, self._is_solitary = seat.relays, seat.is_solitary
        # The nodes ship into the data folder itself.
        self.shares_folder = seat.storage.address == str(folder.path.parents[1])
        self._is_unasked, self._is_known = is_unasked, False
        self._shipper = Shipper(seat.storage, spool.folder, seat.pulse)
        self._roll = Roll(seat.pulse, seat.within)
        self._own_logs, self._has_copied = Tail(spool.folder), False
        self._copying, self._fetching = threading.Lock(), threading.Lock()
        self._stage = Stage.RUNNING
        self._shipped_stage: Stage | None = None
        self._fetched: object = None  # the listing that was last acted on
        self._alarms = self._alarms_heeded = 0
        self._wanted_at = self._detail_wanted_at()
        self._due = 0.0
        self._failing_since: float | None = None
        self._busy_since: float | None = None
        self._has_told = self._has_waited = False
        self._chores = [
            Chore(Errand("shipping the logs", self._attend_timed, warn), _TICK_S),
            Chore(Errand("timing the storage", self._notice_stall, warn), 1.0),
            Chore(Errand("fetching the logs", self._fetch_if_leading, warn), _TICK_S),
        ]

    @property
    def leads(self) -> bool:
        return self._is_known and self._roll.leader == self._node

    @property
    def kill(self) -> str | None:
        """Why another node has ended the job."""
        return self._roll.kill

    def vanished(self) -> list[str]:
        # Once srun has ended, so have its tasks.
        after_the_job = _SLOWEST_PULSE_S if self._relays else QUIET_S
        longest = after_the_job if self._has_waited else VANISHED_S
        return [node for node, silence in self._roll.running().items() if silence >= longest]

    def copy_own_logs(self) -> None:
        """Into the data folder, which does not depend on the storage."""
        with self._copying:
            self._has_copied = True
            try:
                copy_news(self._own_logs, self._folder)
            except Gap:  # a log was deleted there, and the spool still has all of it
                self._own_logs = Tail(self._spool.folder)
                copy_news(self._own_logs, self._folder)

    def fetch_tasks(self) -> bool:
        """Once an `srun` has ended, its tasks have shipped all. Whether that has been fetched."""
        if not self._relays or self._failing_since is not None:
            return False
        with contextlib.suppress(OSError), self._fetching:
            pulses = read_pulses(self._storage, self._folder.id)
            fetch(self._storage, self._folder, (p for p in pulses.values() if p.node != self._node))
            return True
        return False

    def gather(self) -> bool:
        """Once the job has ended: whether this node brings the whole run into its data folder."""
        self._stage = Stage.ENDED
        is_shipped = self._await_shipment()
        if not self._wants_a_copy():
            return False
        began = time.monotonic()
        while is_shipped and self._others_are_ending(time.monotonic() - began):
            self._job.linger(_TICK_S)
        self._has_waited = True
        if not self._wants_a_copy():
            return False
        if is_shipped:
            Errand("fetching the logs", self._fetch, self._warn)()
        return True

    def leave(self) -> None:
        """Ship the rest. The spool goes only once all of it is elsewhere."""
        has_given_up, self._stage = self._failing_since is not None, Stage.GONE
        is_safe = not self._has_news() or (not has_given_up and self._await_shipment())
        for chore in self._chores:
            chore.stop()
        with contextlib.suppress(OSError):
            for spooled in _with_trials(self._spool.folder):
                if (files := spooled.path / "files").is_dir():
                    is_shipped, is_safe = is_safe, False
                    target = self._folder.path.with_name(spooled.id) / "files"
                    shutil.copytree(files, target, dirs_exist_ok=True)
                    is_safe = is_shipped
        # The leader may have left before this node's last shipment.
        if not is_safe or (self.shares_folder and self._has_news()):
            Errand("copying the logs", self._copy_at_last, self._warn)()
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
        if self._is_solitary and self._shipped_stage is Stage.GONE:  # no one needs a second copy
            for name in ("pulses", "parcels"):
                shutil.rmtree(self._folder.path / name, ignore_errors=True)

    def _attend_timed(self) -> None:
        self._busy_since = began = time.monotonic()
        try:
            self._attend()
        finally:
            self._busy_since = None
        seconds = time.monotonic() - began
        if seconds >= _STALLED_S and self.leads and self.shares_folder:
            stall = f"{phrases.duration(seconds)}, while the data folder did not answer"
            self._log.write("warning", {"message": f"hangs for {stall}."})

    def _notice_stall(self) -> None:
        """A network file system gives no error: it keeps its caller waiting."""
        since = self._busy_since
        if since and time.monotonic() - since >= _STALLED_S and not self._has_told:
            self._has_told = True
            if self._roll.leader == self._node:
                self._warn(f"{self._storage.address} does not answer. The logs wait on each node.")

    def _has_news(self) -> bool:
        spool = self._spool.folder
        return not self._is_unasked or len(spool.logs()) > 1 or bool(later_trials(spool))

    def _attend(self) -> None:
        now, interrupted_at = time.monotonic(), self._job.interrupted_at
        in_a_hurry = interrupted_at is not None and now - interrupted_at < _HURRY_S
        kill = "" if self._roll.kill else self._job.killed_for or ""
        stage, pulse = self._stage, self._shipper.pulse
        is_urgent = in_a_hurry or kill != pulse.kill or stage is not self._shipped_stage
        is_due = now >= self._due or (is_urgent and self._failing_since is None)
        if not is_due or self._shipped_stage is Stage.GONE or not self._has_news():
            return
        pause = max(PULSE_S, len(self._roll.pulses) / _NODES_A_SECOND)
        self._due = now + min(pause, _SLOWEST_PULSE_S)
        if self.leads and (wanted_at := self._detail_wanted_at()) != self._wanted_at:
            self._wanted_at, self._alarms = wanted_at, self._alarms + 1
        # A pulse vouches for the ranks' silence, which a full spool would explain as well.
        if not (self._spool.folder.cut_logs() or self._spool.folder.takes_no_more()):
            self._log.write("pulse", {} if self._failing_since is None else {"cut_off": True})
        try:
            self._shipper.ship(stage=stage, kill=kill, alarms=self._alarms)
            self._roll.call(read_pulses(self._storage, self._folder.id), time.monotonic())
        except OSError as error:
            self._failed(error, now)
        else:
            self._succeeded(stage)
        self._is_known = True

    def _failed(self, error: OSError, now: float) -> None:
        self._failing_since = self._failing_since or now
        if not self._has_told and time.monotonic() - self._failing_since >= _WORTH_TELLING_S:
            self._has_told = True
            if self._roll.leader == self._node:
                self._warn(f"{self._storage.trouble(error)} The logs wait on each node.")

    def _succeeded(self, stage: Stage) -> None:
        if self._has_told and self._failing_since and self.leads:
            outage = phrases.duration(time.monotonic() - self._failing_since)
            self._warn(f"{self._storage.address} is back after {outage}.")
        self._failing_since, self._has_told, self._shipped_stage = None, False, stage
        self._job.has_remote_tasks = self._relays and self._roll.has_followers
        if self._roll.kill:
            self._job.kill(self._roll.kill)
        if (alarms := self._alarms + self._roll.alarms) != self._alarms_heeded:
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
        if self.leads and self._failing_since is None and self._roll.pulses is not self._fetched:
            self._fetched = self._roll.pulses
            # What cannot be had now is late, which the assessment says.
            with contextlib.suppress(OSError):
                self._fetch()

    def _fetch(self) -> None:
        others = [pulse for node, pulse in self._roll.pulses.items() if node != self._node]
        with self._fetching:
            fetch(self._storage, self._folder, others)

    def _wants_a_copy(self) -> bool:
        if self.leads:
            return True
        if not self._is_known or self._node.startswith(FOLLOWER) or self.shares_folder:
            return False
        if self._has_copied:
            return True
        # If this node's log is there already, so is the leader, which shares the folder.
        own = self._log.path.rpartition("/")[2]
        launch = self._shipper.pulse.launch
        is_small = sum(p.launch == launch for p in self._roll.pulses.values()) <= _MOST_COPIES
        return is_small and not (self._folder.path / own).exists()

    def _await_shipment(self) -> bool:
        """Of everything written so far, with the present stage."""
        began = time.monotonic()
        while self._has_news() and self._shipped_stage is not self._stage:
            if self._is_out_of_time(began, _FOR_STORAGE_S):
                return False
            self._job.linger(_TICK_S / 10)
        return True

    def _others_are_ending(self, waited: float) -> bool:
        """A node that is heard from may go on for long. One that is not may have vanished."""
        silences = [one for one in self._roll.running().values() if one < QUIET_S]
        if not silences or self._is_out_of_time(time.monotonic() - waited, 2 * QUIET_S):
            return False
        return waited < _FOR_NODES_S or max(silences) > _SLOWEST_PULSE_S

    def _is_out_of_time(self, began: float, longest: float) -> bool:
        now, interrupted_at = time.monotonic(), self._job.interrupted_at
        if interrupted_at is not None and began - interrupted_at < _HURRY_S:
            longest = _AFTER_SIGNAL_S
        return now - began > longest


def _with_trials(first: RunFolder) -> list[RunFolder]:
    return [first, *later_trials(first).values()]
