"""tracker says where the probe did not get in, and only there."""

import sys
from types import SimpleNamespace

import pytest

from tests.support.supervised import Supervised, events, eventually, python_job
from tracker.launch.unrecorded import UnrecordedProcess, UnrecordedRanks, obstacle
from tracker.runners.process.injection import recording_environment


def run_of(ranks, world_size=1, steps=1):
    members = [SimpleNamespace(rank=rank, pid=100 + rank, attempt=0) for rank in ranks]
    steps = steps if ranks else 0
    return SimpleNamespace(
        members=members, world_size=world_size, updates=steps, attempts=1, ended_at=None
    )


def unrecorded(pid=7, rank=None, uses_torch=True, communicates=False):
    return UnrecordedProcess(pid, "the remedy", rank, uses_torch, communicates)


def warnings_in_a_minute(processes, run):
    spots, said = UnrecordedRanks(), []
    for now in range(60):
        spots.see(processes, now)
        said.append(spots.warning(run, now))
    return list(filter(None, [*said, spots.warning(run, 60, over=True)]))


@pytest.mark.parametrize(
    ("processes", "run"),
    [
        ([unrecorded()], run_of([])),
        ([unrecorded(7, 1), unrecorded(8, 2)], run_of([0], 3)),
        ([unrecorded(communicates=True)], run_of([0], 2)),
        ([], run_of([0, 1], 4)),
    ],
)
def test_an_unrecorded_rank_is_named_once_within_a_minute(processes, run, snapshot):
    (warning,) = warnings_in_a_minute(processes, run)
    assert warning == snapshot


@pytest.mark.parametrize(
    ("processes", "run"),
    [
        pytest.param([unrecorded()], run_of([0, 1], 2), id="isolated launcher"),
        pytest.param([unrecorded(rank=0)], run_of([0], 2, steps=0), id="a rank's isolated child"),
        pytest.param([unrecorded(uses_torch=False)], run_of([]), id="a tool"),
        pytest.param([unrecorded(pid=100, rank=0)], run_of([0]), id="records by itself"),
        pytest.param([], run_of([0], 2, steps=0), id="waits for a late rank"),
    ],
)
def test_no_warning_where_nothing_is_lost(processes, run):
    assert warnings_in_a_minute(processes, run) == []


def test_each_way_of_keeping_the_probe_out_is_told_apart(tmp_path, snapshot):
    good = recording_environment(tmp_path, tmp_path, {})
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").touch()

    def reason(*arguments, **changes):
        return obstacle(["python", *arguments], good | changes, str(tmp_path))

    assert reason("-u", "-W", "ignore", "-Ximporttime", "train.py", "-I") is None
    assert reason("-mIES", "-E") is None
    assert reason(PYTHONPATH=f"src:{good['PYTHONPATH']}:own") is None
    assert [
        reason("-X", "dev", "-uI", "train.py"),
        reason(PYTHONPATH="src"),
        reason(PYTHONPATH=f"own:{good['PYTHONPATH']}"),
        reason(TRACKER_RUN_FOLDER=""),
    ] == snapshot


def test_an_isolated_python_is_reported_however_soon_it_ends(cli, data):
    command = [sys.executable, "-I", "-c", "pass"]
    stderr, [warning] = cli("run", *command).stderr, events(data, "warning")
    assert obstacle(command, {}, ".") in warning.message in stderr


def test_a_wrapper_that_overwrites_pythonpath_is_reported_while_the_job_runs(cli, data, tmp_path):
    python_job(tmp_path, 'import torch; wait_for("go")')
    wrapper = ["sh", "-c", 'RANK=0 PYTHONPATH=src "$0" job.py', sys.executable]
    with Supervised(cli, data, *wrapper) as run:
        eventually(lambda: "PYTHONPATH=$PYTHONPATH:" in run.output)
        run.release()
        assert run.wait() == 0
    (warning,) = events(data, "warning")
    assert "rank 0" in warning.message
