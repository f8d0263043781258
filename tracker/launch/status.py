"""Finds out what every rank is doing right now, for `tracker status`."""

import time
from dataclasses import replace

from tracker.analysis import phrases
from tracker.analysis.rank_status import rank_statuses
from tracker.detectors.hang.detector import Hang
from tracker.launch.native_frames import NativeStack, dump_stack
from tracker.logs.folder import RunFolder
from tracker.monitor import Monitor
from tracker.render.status import RunStatus

_MAX_DUMPED = 8
_BLOCKED_STATES = ("silent", "stalled", "waiting")  # ranks that hold the others up come first


def current_status(folder: RunFolder) -> RunStatus:
    monitor = Monitor(folder)
    monitor.poll()
    # Again, since the ranks have written more while a long run was being read.
    now, run, latest = time.time(), monitor.poll(), monitor.analysis.latest
    attempt = latest.attempt
    reached = {one.rank: one.job_step for one in run.members if one.attempt == attempt.number}
    ranks = [
        replace(
            status,
            doing=phrases.with_job_steps(status.doing, attempt.job_step),
            steps=reached.get(status.rank, 0),
        )
        for status in rank_statuses(attempt, latest.detector(Hang).states, now)
    ]
    dumps: dict[int, NativeStack] = {}
    for status in [one for state in _BLOCKED_STATES for one in ranks if one.state == state]:
        if len(dumps) < _MAX_DUMPED and (dump := dump_stack(attempt.ranks[status.rank])):
            dumps[status.rank] = dump
            if dump.stopped:
                ranks[status.rank] = replace(
                    status, state="stopped", doing="is stopped by a signal"
                )
    native = {rank: dump.frames for rank, dump in dumps.items()}
    problems = dict.fromkeys(dump.problem for dump in dumps.values() if dump.problem)
    return RunStatus(run, attempt.number, ranks, native, list(problems))
