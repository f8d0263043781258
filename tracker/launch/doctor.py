"""Tries a user's job for a few steps, and says what tracker covers in it and what that costs."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tracker.analysis import phrases
from tracker.analysis.assessment import Assessment
from tracker.analysis.findings import Finding
from tracker.errors import TrackerError
from tracker.launch.options import Options
from tracker.launch.supervisor import supervise
from tracker.logs.folder import DataFolder, LogFile, RunFolder
from tracker.logs.reader import all_events
from tracker.render import terminal
from tracker.runners.probe.events import CostEvent, ProcessEvent
from tracker.runners.probe.instruments.budget import settings
from tracker.runners.probe.instruments.budget.strides import DAY_S
from tracker.runners.probe.log import encode

NO_STEP = 1  # the exit code where the job succeeded and nothing of it could be checked
_NOTICEABLE = 0.02  # of a step
_KERNELS = {"c": "the C kernel", "triton": "the Triton kernel", "torch": "torch operations"}


@dataclass(frozen=True)
class Cost:
    """One rank's mean step, over the later half of those timed: the first ones record more."""

    steps: range
    seconds: float
    instruments: dict[str, float]
    log_bytes: float
    kernel: str | None

    @property
    def recording(self) -> float:
        return sum(self.instruments.values())

    @property
    def share(self) -> float:
        """Of the time that the step takes by itself."""
        return self.recording / max(self.seconds - self.recording, 1e-9)


@dataclass(frozen=True)
class Diagnosis:
    run: Assessment
    costs: dict[int, Cost]  # by rank
    was_ended: bool  # by tracker, because it had done its steps
    exit_code: int


def examine(command: Sequence[str], steps: int, data: DataFolder) -> Diagnosis:
    """Run the job until it is past `steps`. Its record is not kept."""
    environment = {settings.TIME_INSTRUMENTS: "1"}
    options = Options(on_hang="kill", environment=environment, quiet=True, max_steps=steps)
    with _scratch_folder(data) as scratch:
        outcome = supervise(command, options, scratch)
        if outcome.assessment is None:
            raise TrackerError("the job's logs could not be read; the reason is above.")
        run, costs = outcome.assessment, read_costs(outcome.folder, outcome.assessment, steps)
    was_ended = outcome.killed_for == "doctor"
    code = 0 if was_ended else outcome.exit_code
    return Diagnosis(run, costs, was_ended, code or (0 if run.updates else NO_STEP))


@contextlib.contextmanager
def _scratch_folder(data: DataFolder) -> Iterator[DataFolder]:
    """Inside the data folder, so that the job writes to the disk that a run would."""
    was_there = data.path.exists()
    try:
        data.path.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory("", "doctor-", data.path, ignore_cleanup_errors=True)
    except OSError as error:
        raise data.unwritable(error) from error
    try:
        with scratch as path:
            yield DataFolder(Path(path))
    finally:
        if not was_there:
            with contextlib.suppress(OSError):
                data.path.rmdir()


def read_costs(folder: RunFolder, run: Assessment, steps: int) -> dict[int, Cost]:
    """Of each rank of the last attempt that timed its instruments, up to step `steps`."""
    logs = {log.name: log for log in folder.logs()}
    last = max((member.attempt for member in run.members), default=0)
    return {
        member.rank: cost
        for member in run.members
        if member.rank is not None
        and member.attempt == last
        and (cost := _cost_in(logs[member.log], steps))
    }


def _cost_in(log: LogFile, steps: int) -> Cost | None:
    timed: list[CostEvent] = []
    sizes, size = [], 0
    for event in all_events(log):
        if not isinstance(event, CostEvent):
            size += len(encode(event))
        elif event.step <= steps:
            timed.append(event)
            sizes.append(size)
            size = 0
    if not timed:
        return None
    timed, sizes = timed[len(timed) // 2 :], sizes[len(sizes) // 2 :]
    spent: Counter[str] = Counter()
    for event in timed:
        spent.update(event.instruments)
    return Cost(
        range(timed[0].step, timed[-1].step + 1),
        fmean(event.seconds for event in timed),
        {name: seconds / len(timed) for name, seconds in spent.most_common()},
        fmean(sizes),
        timed[-1].kernel,
    )


def report(diagnosis: Diagnosis) -> str:
    run = diagnosis.run
    findings = [terminal.finding_text(finding, run.members) for finding in run.findings]
    parts = [_ending(diagnosis), *findings, "\n".join(terminal.coverage_lines(run))]
    if diagnosis.costs:
        parts += _cost_report(diagnosis)
    elif run.updates:
        parts.append("Cost: not measured. That takes two steps, with the weights instrument on.")
    return "\n\n".join(parts)


def _ending(diagnosis: Diagnosis) -> str:
    steps = phrases.count(diagnosis.run.updates, "step")
    if diagnosis.was_ended:
        return f"tracker ended the job with SIGTERM after {steps}; a launcher may complain above."
    return f"The job ended after {steps} ({diagnosis.run.status})."


def _cost_report(diagnosis: Diagnosis) -> Iterator[str]:
    rank, cost = max(diagnosis.costs.items(), key=lambda item: item[1].share)
    device = next((m.device for m in reversed(diagnosis.run.members) if m.rank == rank), None)
    on_gpu = (device or "").startswith("cuda")
    where = f", on rank {rank}, where it is highest" if len(diagnosis.costs) > 1 else ""
    rows = ((name, f"{seconds * 1e3:.3f}") for name, seconds in cost.instruments.items())
    table = terminal.table(("INSTRUMENT", "MS PER STEP"), rows)
    yield (
        f"Cost: {cost.recording * 1e3:.2f} ms in a step of {cost.seconds * 1e3:,.1f} ms, which "
        f"adds {cost.share:.1%} (mean of steps {phrases.spans(cost.steps)}{where})."
        + (" That is the host's time; work on the GPU is not counted." if on_gpu else "")
        + f"\n{table}"
    )
    yield "\n".join([_disk_line(diagnosis), *_advice(cost, on_gpu)])


def _disk_line(diagnosis: Diagnosis) -> str:
    rate = fmean(cost.log_bytes / cost.seconds for cost in diagnosis.costs.values())
    a_day = rate * DAY_S * diagnosis.run.world_size
    line = f"Logs: {a_day / 1e9:,.2f} GB a day at this pace"
    budget = settings.read_settings()[0].bytes_a_day
    if budget is None or a_day <= budget:
        return f"{line}."
    return f"{line}; detail will be thinned to fit {budget / 1e9:g} GB ({settings.DISK_BUDGET})."


def _advice(cost: Cost, on_gpu: bool) -> Iterator[str]:
    if cost.kernel in _KERNELS:
        yield f"Checksums are taken by {_KERNELS[cost.kernel]}."
    if cost.kernel == "torch" and not on_gpu:
        yield "With a C compiler on the job's PATH, tracker builds a kernel that is faster."
    if cost.kernel == "torch" and on_gpu:
        yield "`tracker doctor --gpu` proves the Triton kernel on this GPU, or says why it cannot."
    if cost.share > _NOTICEABLE:
        yield (
            f"To spend less, set {settings.TIME_BUDGET}=1%, which checks fewer steps, or pass "
            "--off INSTRUMENT to `tracker run`."
        )


def alarms(run: Path) -> list[Finding]:
    """Of a GPU check's run, as at the end of its logs: a hang shows only while ranks seem alive."""
    from tracker.monitor.run_analysis import RunAnalysis

    analysis = RunAnalysis(run.name)
    for log in RunFolder(run).logs():
        events = list(all_events(log))
        if events and isinstance(events[0], ProcessEvent):
            events[0].host = "elsewhere"  # so that no one looks for its pid here
        analysis.see(log.name, events, 0.0)
    return [finding for finding in analysis.assess(0.0).findings if finding.is_alarm]
