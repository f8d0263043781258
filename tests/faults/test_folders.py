"""The job trains on, and tracker says what it has missed, whatever becomes of the data folder."""

import contextlib
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import ranks
from tests.support.command_line import torchrun
from tests.support.mounts import Mounts, stalled
from tests.support.scripts import Logged
from tests.support.supervised import LIMIT_S, eventually, python_job
from tracker.analysis.assessment import Status
from tracker.logs.folder import DataFolder
from tracker.logs.mounts import is_remote
from tracker.logs.reader import all_events
from tracker.monitor import Monitor
from tracker.runners.probe.durable_log import DurableLog
from tracker.runners.probe.events import (
    ExitEvent,
    GroupEvent,
    ProcessEvent,
    RunEvent,
    RunSettings,
    StepEvent,
)
from tracker.runners.process.process_tree import send

LIMIT = """
import resource
sys.dont_write_bytecode = True  # Python would leave a cut file in its cache
def limit(size=resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
def own_log():
    return glob.glob(f"{os.environ['TRACKER_RUN_FOLDER']}/rank-*-{os.getpid()}-*.jsonl")[0]
net = DDP(model)
"""


def warnings(output):
    return [line for line in output.splitlines() if line.startswith("tracker: ")]


def missed(run):
    return " ".join(run.coverage.not_checked)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "seed", [1, *(pytest.param(n, marks=pytest.mark.heavy) for n in range(2, 6))]
)
def test_steps_that_do_not_fit_are_a_gap_with_one_warning_and_no_alarm(record, tmp_path, seed):
    chance = random.Random(seed)
    # Each rank's log is full for a stretch of its own; under an odd seed, rank 1's stays so.
    first = [chance.randint(1, 10) for _ in range(2)]
    last = [first[0] + chance.randint(2, 8), 99 if seed % 2 else first[1] + chance.randint(2, 8)]
    loop = f"""
for step in range(1, 21):
    if step == {first}[rank]:
        limit(os.path.getsize(own_log()) + {chance.randint(0, 100)})
    if step == {last}[rank]:
        limit()
    train(net)
"""
    recorded = record(ranks.script(tmp_path, LIMIT + loop), ranks=2)
    assert len(warnings("".join(recorded.outputs))) == 1
    assert not recorded.alarms and recorded.assessment.status is Status.FINISHED
    for rank in (0, 1):
        kept = [step for step in range(1, 21) if not first[rank] <= step < last[rank]]
        assert [event.step for event in recorded.events("step", rank)] == kept
    assert recorded.events("parameters") and "could not write" in missed(recorded.assessment)
    assert (f"rank 1 after step {first[1] - 1}." in missed(recorded.assessment)) == bool(seed % 2)


def test_a_deleted_folder_comes_back_with_the_later_steps_and_the_gap(record, tmp_path):
    loop = """
        import shutil
        net, folder = DDP(model), os.environ["TRACKER_RUN_FOLDER"]
        for _ in range(3):
            train(net)
        dist.barrier()
        if rank == 0:
            os.rename(folder, "doomed")
            shutil.rmtree("doomed")
        dist.barrier()
        wait_until_logged('"gap"', times=2)
        for _ in range(3):
            train(net)
    """
    recorded = record(ranks.script(tmp_path, loop), ranks=2)
    assert len(warnings("".join(recorded.outputs))) == 1
    assert not recorded.alarms and recorded.assessment.status is Status.FINISHED
    assert [event.step for event in recorded.events("step", 1)] == [4, 5, 6]
    assert "ranks 0-1 could not write" in missed(recorded.assessment)


def test_a_log_that_stays_full_holds_a_bounded_amount_and_then_its_first_line(data):
    folder = data.new_run()
    with files_limited_to(0):
        log = DurableLog(folder.path, ProcessEvent(role="rank", rank=0))
        for step in range(5000):
            log.write(StepEvent(step=step))
            log.write(GroupEvent(name=str(step), ranks=[0]))
        log.write(ExitEvent(code=0))
    assert len(folder.cut_logs()) == 1
    log.look()
    log.close()
    head, *groups, ending, gap = all_events(folder.logs()[0])
    assert (type(head), type(ending), folder.cut_logs()) == (ProcessEvent, ExitEvent, [])
    assert 1000 < len(groups) < 1100 and len(groups) + gap.events == 10_000


@pytest.mark.parametrize(("is_cut", "hangs"), [(True, []), (False, ["hang"])])
def test_a_rank_that_cannot_write_is_not_taken_for_hung(data, monkeypatch, is_cut, hangs):
    folder, now = data.new_run(), time.time()
    supervisor = DurableLog(folder.path, ProcessEvent(role="supervisor"))
    supervisor.write(RunEvent(settings=RunSettings(hang_timeout=10)))
    log = DurableLog(folder.path, ProcessEvent(role="rank", rank=0, attempt=0, world_size=1))
    log.write(StepEvent(step=1))
    with files_limited_to(0) if is_cut else contextlib.nullcontext():
        log.write(StepEvent(step=2))
    monitor = Monitor(folder)
    for later in range(0, 60, 2):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        run = monitor.poll()
    assert [finding.kind for finding in run.findings] == hangs
    supervisor.close()
    log.close()


@pytest.mark.parametrize(
    ("path", "remote"),
    [("/home/new/data", True), ("/home/disk/data", False), ("/homely", False), ("/s3/x", True)],
)
def test_a_folder_is_remote_by_the_mount_that_is_nearest_above_it(tmp_path, path, remote):
    kinds = {"": "fuse.fuse-overlayfs", "/home": "nfs4", "/home/disk": "xfs", "/s3": "fuse.s3fs"}
    mounts = {f"{tmp_path.resolve()}{point}": kind for point, kind in kinds.items()}
    (tmp_path / "link").symlink_to(f"{tmp_path}{path}")
    assert is_remote(Path(f"{tmp_path}{path}"), mounts) == remote
    assert is_remote(tmp_path / "link", mounts) == remote


# Under a real `tracker run`, on real file systems.

ENDLESS = """
import importlib.util
net, step = DDP(model), 0
while True:
    train(net)
    step += 1
    importlib.util.find_spec("absent")  # as a late import does, it searches all of sys.path
    if rank == 0:
        with open("step.draft", "w") as file:
            file.write(f"{step} {os.getpid()}")
        os.rename("step.draft", "step")
    stop = torch.tensor(float(os.path.exists("stop")))
    dist.all_reduce(stop)
    if stop:
        break
    time.sleep(0.01)
dist.barrier()
dist.destroy_process_group()
"""


class Endless:
    """Two ranks that train until they are told to stop, and are killed if they seem to hang."""

    def __init__(self, cli, mounts):
        self._cli, self._mounts, self.process = cli, mounts, None

    def start(self):
        folder = self._cli.cwd
        (folder / "spools").mkdir()
        job = torchrun(2, ranks.script(folder, ENDLESS))
        options = ["--name=kept", "--hang-timeout=15", "--on-hang=kill"]
        command = [sys.executable, "-m", "tracker", "run", *options, "--", *job]
        self.process = subprocess.Popen(
            self._mounts.inside(*command, cwd=folder),
            env=self._cli.env | {"TMPDIR": str(folder / "spools")},
            stderr=subprocess.PIPE,
            text=True,
        )
        self.advance(20)

    def _progress(self):
        assert self.process.poll() is None, self.process.communicate()[1]
        file = self._cli.cwd / "step"
        return list(map(int, file.read_text().split())) if file.exists() else [0, 0]

    def advance(self, steps):
        goal = self._progress()[0] + steps
        eventually(lambda: self._progress()[0] >= goal)

    def train_for(self, seconds):
        """Returns by how many bytes rank 0 and the supervisor have grown."""
        watched = [psutil.Process(self._progress()[1]), psutil.Process(self.process.pid)]
        before, until = [one.memory_info().rss for one in watched], time.monotonic() + seconds
        while time.monotonic() < until:
            self.advance(10)
        return [one.memory_info().rss - size for one, size in zip(watched, before, strict=True)]

    def finish(self, data):
        """The warnings before the summary, and the run."""
        (self._cli.cwd / "stop").touch()
        output = self.process.communicate(timeout=LIMIT_S)[1]
        assert self.process.returncode == 0, output
        (folder,) = DataFolder(data).runs()
        run = Monitor(folder).poll()
        assert (run.status, run.description.name) == (Status.FINISHED, "kept"), output
        assert not [finding for finding in run.findings if finding.is_alarm], output
        return warnings(output)[:-1], run

    def end(self):
        if self.process is not None and self.process.poll() is None:
            send(psutil.Process(self.process.pid).children(recursive=True), 9)
            self.process.kill()
            self.process.communicate()


@pytest.fixture
def mounts():
    with contextlib.closing(Mounts()) as made:
        yield made


@pytest.fixture
def job(cli, mounts):
    endless = Endless(cli, mounts)
    yield endless
    endless.end()


def fill(path):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.heavy
def test_a_disk_that_fills_up_for_good_costs_the_later_steps_and_nothing_else(job, mounts, data):
    mounts.small_disk(data.path, "32m")
    job.start()
    until = time.monotonic() + 25
    while time.monotonic() < until:
        fill(mounts.seen(data.path / "filler"))
        assert job.train_for(1)[0] < 8 << 20
    told, run = job.finish(mounts.seen(data.path))
    assert len(told) == 1 and "cannot write" in told[0], told
    assert "could not" in missed(run)


@pytest.mark.heavy
def test_a_data_folder_that_is_deleted_is_made_again_for_the_rest_of_the_run(job, data, tmp_path):
    job.start()
    data.path.rename(tmp_path / "doomed")
    shutil.rmtree(tmp_path / "doomed")
    job.train_for(20)
    told, run = job.finish(data.path)
    assert len(told) == 1 and "were deleted" in told[0], told
    assert "could not write" in missed(run) and run.world_size == 2
    assert run.steps == int((tmp_path / "step").read_text().split()[0])


@pytest.mark.heavy
def test_a_folder_that_stalls_for_a_minute_holds_up_no_step_and_loses_none(
    job, mounts, data, tmp_path
):
    server = mounts.network_folder(data.path, tmp_path / "server")
    job.start()
    with stalled(server):
        assert job.train_for(60)[0] < 8 << 20
    job.train_for(5)
    told, run = job.finish(tmp_path / "server")
    assert len(told) == 1 and "does not answer" in told[0], told
    assert "did not answer" in missed(run)
    (folder,) = DataFolder(tmp_path / "server").runs()
    last = int((tmp_path / "step").read_text().split()[0])
    steps = sorted((rank, event.step) for rank, event in Logged(folder).ranked(StepEvent))
    assert steps == [(rank, step) for rank in (0, 1) for step in range(1, last + 1)]
    assert not list(tmp_path.glob("spools/tracker-*")) and not (folder.path / "parcels").exists()


@pytest.mark.heavy
def test_a_rank_that_cannot_see_the_spool_writes_into_the_remote_folder(cli, mounts, data):
    mounts.network_folder(data.path, cli.cwd / "server")
    elsewhere = ["env", "TRACKER_RUN_FOLDER=absent", *python_job(cli.cwd, "become_rank()")]
    command = [sys.executable, "-m", "tracker", "run", "--", *elsewhere]
    subprocess.run(mounts.inside(*command, cwd=cli.cwd), env=cli.env, check=True, timeout=LIMIT_S)
    (folder,) = DataFolder(cli.cwd / "server").runs()
    assert sorted(writer.role for writer in Logged(folder).writers) == ["rank", "supervisor"]


@pytest.mark.parametrize("order", ["become_rank(); protect()", "protect(); become_rank()"])
def test_a_folder_that_becomes_read_only_gives_one_warning_and_shows_in_the_coverage(
    cli, data, order
):
    # Root is held to a folder's mode only without its capabilities.
    plainly = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    if plainly and not (shutil.which("setpriv") and not subprocess.call([*plainly, "true"])):
        pytest.skip("as root, needs setpriv")
    source = f"protect = lambda: os.chmod(os.environ['TRACKER_RUN_FOLDER'], 0o555)\n{order}"
    command = [*plainly, sys.executable, "-m", "tracker", "run", *python_job(cli.cwd, source)]
    done = subprocess.run(command, cwd=cli.cwd, env=cli.env, capture_output=True, text=True)
    (folder,) = data.runs()
    folder.path.chmod(0o755)
    assert done.returncode == 0 and len(warnings(done.stderr)[:-1]) == 1, done.stderr
    run = Monitor(folder).poll()
    assert run.status is Status.FINISHED and "read-only" in missed(run)
