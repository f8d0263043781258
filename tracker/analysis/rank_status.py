"""What each rank is doing, in words: for `tracker status`, and for hangs and crashes."""

import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, unique
from typing import NamedTuple

from tracker.analysis import phrases
from tracker.analysis.collectives import located
from tracker.analysis.majority import group_ranks
from tracker.analysis.rank_state import RankState, RankStates
from tracker.analysis.state import Attempt
from tracker.analysis.wait_graph import WaitGraph
from tracker.runners.probe.events import Frame

FRAMES_SHOWN = 4

_GPU_WORK = {
    "forward": "the forward pass or the script's own work",
    "backward": "the backward pass",
    "optimizer": "the optimizer step",
}
SEE_STATUS = " `tracker status` shows where each rank is."
SAME_ORDER = (
    "Every rank of a group must call the same collectives in the same order. Look for a "
    "condition around these lines that differs between the ranks."
)


@unique
class Cause(Enum):
    """Why a rank does not arrive where others wait for it. The value is what to do about it."""

    NEVER_JOINED = (
        "Look at what the missing ranks do before init_process_group, and check that they were "
        "started with the same address, port and world size."
    )
    NEVER_ARRIVED = SAME_ORDER
    OUT_OF_BATCHES = (
        "Give every rank the same number of batches (DistributedSampler, or drop_last=True), or "
        "train inside DDP's join()."
    )
    EXITED = f"No rank may exit before the others. {OUT_OF_BATCHES}"
    FAILED = "Have the launcher end the job when a rank fails."
    HOST_LOST = (
        "That machine is down, was preempted, or is cut off from the network. Look at the "
        "scheduler's log and at the machine's own."
    )
    SILENT = "`tracker status` on its host tells which, and with py-spy shows its native frames."
    STOPPED = "`tracker status` on its host tells which, and with py-spy shows where it is blocked."
    HOLDS_GIL = (
        "A native call or a regular expression is not returning. With py-spy installed, "
        "`tracker status` shows which."
    )
    GPU_STUCK = (
        "A kernel does not end, or the GPU has failed. Look for Xid errors in `dmesg` on its host. "
        "With CUDA_LAUNCH_BLOCKING=1, the rank's stack shows the kernel's own line."
    )
    WORKING = (
        "If that work is meant to take this long, raise --hang-timeout, or leave it out: the "
        "default limit waits for a rank that is working."
    )
    IN_DATALOADER = "Check the data's storage, and any lock that the DataLoader's workers inherit."
    SPINNING = f"Find out why that line does not end.{SEE_STATUS}"
    STUCK = f"Find out what that line is waiting for.{SEE_STATUS}"
    OVERFLOWED = "All-reduce the overflow flag over every rank before deciding to skip anything."
    HANDLING_EXCEPTION = (
        "A rank that catches an exception skips the collectives that the others still call. Let it "
        "end the job, or have the ranks agree before they go on."
    )


class Reason(NamedTuple):
    cause: Cause
    clause: str  # follows "rank 1"


@dataclass(frozen=True)
class RankStatus:
    """A row of `tracker status`."""

    rank: int
    state: str  # "training", "working", "waiting", "stalled", "silent", "ended" or "absent"
    doing: str
    host: str | None = None
    pid: int | None = None
    steps: int = 0  # completed
    idle: float | None = None  # seconds without progress
    site: str | None = None
    waits_for: list[int] = field(default_factory=list)
    stack: Sequence[Frame] = ()


def rank_statuses(attempt: Attempt, states: RankStates, now: float) -> list[RankStatus]:
    graph, ranks = WaitGraph(states, now), range(attempt.world_size if states else 0)
    return [_status(rank, graph, attempt.run.over) for rank in ranks]


def _status(rank: int, graph: WaitGraph, over: bool) -> RankStatus:
    if (state := graph.states.get(rank)) is None:
        return RankStatus(rank, "absent", "has not joined")
    process, now = state.process, graph.now
    who = (process.host, process.pid, process.steps)
    if process.ended or over:
        return RankStatus(rank, "ended", how_it_ended(process.exit_code), *who)
    if waits := graph.waits.get(rank, []):
        label, doing = "waiting", f"waits in {located(waits[0].call)}"
    elif state.idle(now):
        label = "silent" if state.silence(now) else "working" if state.is_working else "stalled"
        doing = absence_reason(state, now).clause
    else:
        label, doing = "training", "is making progress"
    awaited = sorted({peer for wait in waits for peer in wait.awaited})
    idle = round(state.idle(now), 1)
    return RankStatus(rank, label, doing, *who, idle, state.beat.site, awaited, state.stall.stack)


def absence_reason(state: RankState | None, now: float) -> Reason:
    """What a rank that waits for no one is doing."""
    if state is None:
        return Reason(Cause.NEVER_JOINED, "never joined the process group")
    process = state.process
    if process.ended:
        clause = f"{how_it_ended(process.exit_code)} {after_steps(process.steps)}"
        return Reason(Cause.EXITED if process.exit_code == 0 else Cause.FAILED, clause)
    if not state.is_known:
        return Reason(Cause.NEVER_ARRIVED, "never reached that call")
    if state.silence(now):
        return _silence_reason(state)
    where = f"at {state.beat.site}" if state.beat.site else "outside the script"
    if state.is_working:
        return Reason(Cause.WORKING, f"is working {where}")
    if state.gpu_is_behind:
        work, step = _GPU_WORK.get(state.stall.gpu or "", "its work"), phrases.step(state.step)
        return Reason(Cause.GPU_STUCK, f"has a GPU that has not finished {work} in step {step}")
    if any(frame.file.endswith("data/dataloader.py") for frame in state.stall.stack):
        return Reason(Cause.IN_DATALOADER, f"is stuck in the DataLoader, {where}")
    if state.uses_cpu:
        return Reason(Cause.SPINNING, f"is spinning {where}")
    return Reason(Cause.STUCK, f"is stuck {where}")


def _silence_reason(state: RankState) -> Reason:
    if state.process.node.has_vanished:
        return Reason(Cause.HOST_LOST, f"is on {state.process.host}, which stopped responding")
    if state.cpu_while_silent is None:
        return Reason(Cause.SILENT, "has gone silent: stopped, holding the GIL, or cut off")
    if state.cpu_while_silent >= 1:  # it may get little of a crowded machine
        return Reason(Cause.HOLDS_GIL, "is holding the GIL: no heartbeat, but using CPU")
    clause = "is stopped, or blocked while holding the GIL: no heartbeat, and using no CPU"
    return Reason(Cause.STOPPED, clause)


def after_steps(steps: int) -> str:
    if steps < 2:
        return "after the first step" if steps else "before the first step"
    return f"after {phrases.step(steps)} steps"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def how_it_ended(code: int | None) -> str:
    """`exited with code 1` or `was killed by SIGKILL`."""
    if code is None:
        return "died with an unknown exit code"
    return f"was killed by {signal_name(-code)}" if code < 0 else f"exited with code {code}"


class Stack(NamedTuple):
    """A stack, and the ranks that share it."""

    ranks: list[int]
    frames: Sequence[Frame]

    def lines(self) -> list[str]:
        """The user's innermost frames, and the very innermost where that is a library's."""
        shown = [frame for frame in self.frames if frame.own][-FRAMES_SHOWN:]
        if not self.frames[-1].own:
            shown.append(self.frames[-1])
        return [f"Stack of {phrases.ranks(self.ranks)}:"] + [
            f"  {frame.file}:{frame.line} in {frame.function}"
            + (f": {frame.code}" if frame.code else "")
            for frame in shown
        ]


def distinct_stacks(stacks: Iterable[tuple[int, Sequence[Frame]]]) -> list[Stack]:
    """Of ranks, each with its frames."""
    by_rank = {rank: frames for rank, frames in stacks if frames}
    alike = group_ranks((rank, repr(frames)) for rank, frames in by_rank.items())
    return [Stack(ranks, by_rank[ranks[0]]) for ranks in alike.values()]
