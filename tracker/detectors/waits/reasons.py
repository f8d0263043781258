"""Why a rank is not coming, and what to do about it."""

from dataclasses import dataclass

from tracker.analysis import phrases
from tracker.detectors.waits import wording
from tracker.detectors.waits.standing import Standing


@dataclass(frozen=True)
class Reason:
    clause: str  # follows "rank 1" and "ranks 1-2" alike
    advice: str

    def about(self, ranks: list[int]) -> str:
        clause = self.clause
        if len(ranks) > 1:
            for one, several in (("is", "are"), ("has", "have"), ("stands", "stand")):
                if clause.startswith(f"{one} "):
                    clause = several + clause.removeprefix(one)
        return f"{phrases.ranks(ranks)} {clause}"


SAME_ORDER = (
    "Every rank of a group must issue the same collectives in the same order. Look for a "
    "condition around these lines that differs between the ranks."
)
SEE_STATUS = "`tracker status` shows where each rank stands."
VANISHED = (
    "Nothing more has come from that machine: it is down, was taken away, or is cut off from the "
    "network. Look at the scheduler's log and at the machine's own."
)
_SAME_BATCHES = (
    "Give every rank the same number of batches (DistributedSampler, or drop_last=True), or "
    "train inside DDP's join()."
)
_GPU_WORK = {
    "forward": "the forward pass or the script's own work",
    "backward": "the backward pass",
    "optimizer": "the optimizer's update",
}
_NEVER_JOINED = Reason(
    "never joined the process group",
    "Look at what the missing ranks do before init_process_group, and check that they were "
    "started with the same address, port and world size.",
)


def divergence(standing: Standing, waiting: list[Standing], step: int | None) -> Reason | None:
    """What sent a rank down another path than those that wait for it."""
    if standing.overflowed(step) and not all(other.overflowed(step) for other in waiting):
        return Reason(
            f"overflowed at step {phrases.step(step or 0)} and skipped it",
            "All-reduce the overflow flag over every rank before deciding to skip anything.",
        )
    if error := standing.stall.get("handling"):
        return Reason(
            f"is handling an exception ({error})",
            "A rank that catches an exception skips the collectives that the others still issue. "
            "Let it end the job, or have the ranks agree before they go on.",
        )
    done = standing.stall.get("exhausted") and standing.is_held
    if done and not all(other.stall.get("exhausted") for other in waiting):
        last = phrases.step(standing.step - 1)
        return Reason(f"ran out of batches after step {last}", _SAME_BATCHES)
    return None


def may_wait_for_gpu(standing: Standing, now: float) -> bool:
    """A wait for the device spins, and some calls hold the GIL while they wait."""
    is_on_gpu = (standing.process.device or "").startswith("cuda")
    is_stopped = standing.outside_cpu is not None and standing.outside_cpu < 1
    is_silent = standing.silence(now) and not standing.process.node.has_vanished
    return bool(is_on_gpu and is_silent and not is_stopped)


def whereabouts(standing: Standing | None, now: float) -> Reason:
    """What a rank that waits for no one is doing."""
    if standing is None:
        return _NEVER_JOINED
    if standing.process.ended:
        process = standing.process
        clause = f"{wording.ending(process.exit_code)} {wording.after(process.steps)}"
        if standing.process.exit_code == 0:
            return Reason(clause, f"Let no rank leave before the others. {_SAME_BATCHES}")
        return Reason(clause, "Have the launcher end the job when a rank fails.")
    if not standing.is_known:
        return Reason("never came", SAME_ORDER)
    if standing.silence(now):
        return _silence(standing)
    place = f"at {standing.site}" if standing.site else "outside the script"
    if standing.gpu_is_behind and not standing.is_moving:
        work = _GPU_WORK.get(standing.stall["gpu"], "its work")
        return Reason(
            f"has a GPU that has not finished {work} in step {phrases.step(standing.step)}",
            "A kernel does not end, or the GPU has failed. Look for Xid errors in `dmesg` on its "
            "host. With CUDA_LAUNCH_BLOCKING=1, the rank's stack shows the kernel's own line.",
        )
    if standing.is_moving:
        return Reason(
            f"is working {place}",
            "If that work is meant to take this long, raise --hang-timeout, or leave it out: the "
            "default limit excuses a rank that is working.",
        )
    if any(frame["file"].endswith("data/dataloader.py") for frame in standing.stack):
        return Reason(
            f"stands in its DataLoader, {place}",
            "Check the data's storage, and any lock that the DataLoader's workers inherit.",
        )
    return Reason(
        f"{'is spinning' if standing.is_busy else 'stands'} {place}",
        f"Find out what that line is waiting for. {SEE_STATUS}",
    )


def _silence(standing: Standing) -> Reason:
    if standing.process.node.has_vanished:
        return Reason(f"has vanished with {standing.process.host}", VANISHED)
    advice = "`tracker status` on its host tells which, and with py-spy shows its native frames."
    if standing.outside_cpu is None:
        return Reason("has gone silent: stopped, holding the GIL, or cut off", advice)
    if standing.outside_cpu >= 1:  # it may get little of a crowded machine
        return Reason(
            "is holding the GIL: silent, but using CPU",
            "A native call or a regular expression is running away. With py-spy installed, "
            "`tracker status` shows which.",
        )
    return Reason("is stopped, or blocked while holding the GIL: silent, and using no CPU", advice)
