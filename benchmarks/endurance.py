"""Whether a long run leaves memory and open files flat, in its ranks and in its supervisor."""

import select
import statistics
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field

import psutil

from benchmarks.results import Row
from benchmarks.workspace import RECORDED, Workspace, environment, two_ranks
from tracker.store import Store

_STEPS = 100_000
_SAMPLE_S = 0.25


@dataclass
class Tenth:
    """The samples of one process over a tenth of the run."""

    memory: list[int] = field(default_factory=list)
    files: list[int] = field(default_factory=list)

    @property
    def megabytes(self) -> float:
        return statistics.median(self.memory) / 1e6

    @property
    def open_files(self) -> int:
        """An update of the store opens some for a moment; a leak raises the least."""
        return min(self.files)


def endurance(workspace: Workspace) -> list[Row]:
    data = workspace.new_data()
    command = [*RECORDED, *two_ranks("endurance", "--steps", _STEPS)]
    with subprocess.Popen(command, env=environment(data), stdout=subprocess.PIPE, bufsize=0) as job:
        try:
            tenths = _sample(job)
        except BaseException:
            job.terminate()
            raise
    store = Store(data)
    store.sync()
    stored = len(store.frame("SELECT DISTINCT rank, step FROM steps WHERE step <= ?", [_STEPS]))
    if job.returncode or stored != 2 * _STEPS:
        raise RuntimeError(f"the job exited {job.returncode} with {stored} steps in the store")
    supervisor = tenths.pop(job.pid)
    rank = max(tenths.values(), key=lambda own: (_more_files(own), _growth(own)))
    return [_row("a rank", rank, 0.01), _row("the supervisor", supervisor, 0.1)]


def _sample(job: "subprocess.Popen[bytes]") -> dict[int, list[Tenth]]:
    """Each process's tenths, from the second on."""
    assert job.stdout
    tenths: dict[int, list[Tenth]] = defaultdict(list)
    lines = 0
    while lines < 20:
        while lines < 20 and select.select([job.stdout], [], [], _SAMPLE_S)[0]:
            pid, lines = int(job.stdout.readline()), lines + 1
            for one in (pid,) if lines % 2 else (pid, job.pid):
                tenths[one].append(Tenth())
        for pid, own in tenths.items() if lines < 20 else ():
            process = psutil.Process(pid)
            own[-1].memory.append(process.memory_info().rss)
            own[-1].files.append(process.num_fds())
    return {pid: own[:9] for pid, own in tenths.items()}


def _growth(tenths: list[Tenth]) -> float:
    return tenths[-1].megabytes / tenths[0].megabytes - 1


def _more_files(tenths: list[Tenth]) -> int:
    return tenths[-1].open_files - tenths[0].open_files


def _row(who: str, tenths: list[Tenth], limit: float) -> Row:
    def state(tenth: Tenth) -> str:
        return f"{tenth.megabytes:.1f} MB and {tenth.open_files} open files"

    between = ", ".join(f"{tenth.megabytes:.0f}" for tenth in tenths[1:-1])
    return Row(
        f"Memory and open files of {who} after 100,000 steps",
        state(tenths[-1]),
        f"{state(tenths[0])} in the second tenth; then {between} MB",
        f"≤ +{limit:.0%}, no more files",
        _growth(tenths) <= limit and _more_files(tenths) <= 0,
    )
