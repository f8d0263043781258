"""Finds out what every rank is doing right now, for `tracker status`."""

import time
from dataclasses import replace

from tracker.launch.native_frames import NativeStack, dump_stack
from tracker.logs.folder import RunFolder
from tracker.monitor import Monitor, published
from tracker.monitor.published import Published
from tracker.monitor.whereabouts import whereabouts
from tracker.render.status import RunStatus

_MAX_DUMPED = 8
_BLOCKED_STATES = ("silent", "stalled", "waiting")  # ranks that hold the others up come first


def current_status(folder: RunFolder) -> RunStatus:
    run, where = published.read(folder, folder.logs()) or _from_logs(folder)
    ranks = list(where.ranks)
    dumps: dict[int, NativeStack] = {}
    for status in [one for state in _BLOCKED_STATES for one in ranks if one.state == state]:
        if len(dumps) < _MAX_DUMPED and (dump := dump_stack(status, where.started[status.rank])):
            dumps[status.rank] = dump
            if dump.stopped:
                ranks[status.rank] = replace(
                    status, state="stopped", doing="is stopped by a signal"
                )
    native = {rank: dump.frames for rank, dump in dumps.items()}
    problems = dict.fromkeys(dump.problem for dump in dumps.values() if dump.problem)
    return RunStatus(run, where.attempt, ranks, native, list(problems))


def _from_logs(folder: RunFolder) -> Published:
    monitor = Monitor(folder)
    monitor.poll()
    # Again, since the ranks have written more while a long run was being read.
    now, run = time.time(), monitor.poll()
    return Published(run, whereabouts(monitor.analysis.latest, run, now))
