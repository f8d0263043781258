"""Whatever a rank starts or copies, the run has that rank once and each of its events once."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.scripts import TRAINING, Logged
from tracker.analysis.assessment import Status
from tracker.monitor import Monitor
from tracker.runners.probe.events import MetricsEvent, StepEvent
from tracker.runners.process.injection import recording_environment

JOB = Path(__file__).parent / "jobs" / "child_processes.py"
FORKS = ["fork", "fork that trains", "fork and _exit", "fork twice", "process that trains"]
WORKERS = ["workers that log", "workers that train"]


def assert_each_rank_once(recorded, ranks):
    run, logged = recorded.assessment, Logged(recorded.folder)
    assert sorted(w.rank for w in logged.writers if w.role == "rank") == list(range(ranks))
    assert (run.status, run.attempts, run.steps, run.findings) == (Status.FINISHED, 1, 4, ())
    assert not run.coverage.not_checked
    assert len(logged.events(StepEvent)) == 4 * ranks
    for rank in range(ranks):
        assert [event.step for event in recorded.events("step", rank)] == [1, 2, 3, 4]
        assert len(recorded.events("exit", rank)) == 1
        assert logged.console("stdout", rank) == recorded.outputs[rank].splitlines()
    assert not logged.console("stdout", None)


@pytest.mark.parametrize("ranks", [pytest.param(0, marks=pytest.mark.heavy), 2])
def test_forks_and_data_workers_are_no_ranks_even_if_they_log_or_train(record, ranks):
    recorded = record(JOB, *FORKS, *WORKERS, ranks=ranks)
    assert_each_rank_once(recorded, ranks or 1)
    logged = Logged(recorded.folder).ranked(MetricsEvent)
    assert [rank for rank, _ in logged] == [None] * 6 * (ranks or 1)


@pytest.mark.heavy
def test_a_python_that_a_rank_starts_is_no_rank_even_if_it_trains(record, data):
    path = recording_environment(data.path, data.path, os.environ)["PYTHONPATH"]
    search = os.pathsep.join([path, str(Path(__file__).parents[2])])
    recorded = record(JOB, "subprocess that trains", ranks=2, env={"PYTHONPATH": search})
    assert_each_rank_once(recorded, 2)


def test_forked_trials_of_a_process_that_has_only_logged_are_recorded(scripts, record):
    script = scripts.write(
        TRAINING,
        """
        import multiprocessing, tracker
        tracker.log({"trials": 1})
        trial = multiprocessing.get_context("fork").Process(target=train_step)
        trial.start()
        trial.join()
        """,
    )
    assert [event.step for event in record(script).events("step")] == [1]


def test_copies_and_pickles_hold_nothing_of_tracker(record):
    recorded = record(JOB, "copies", ranks=2)
    assert_each_rank_once(recorded, 2)
    assert recorded.outputs == record(JOB, "copies", ranks=2, probe=False).outputs


@pytest.mark.parametrize(("code", "status"), [(0, Status.FINISHED), (3, Status.FAILED)])
def test_os_exit_keeps_the_code_the_summary_and_the_last_line(scripts, code, status):
    source = f"""
        import os, tracker
        tracker.init()
        for loss in (2.0, 1.0):
            tracker.log({{"loss": loss}})
        print("unfinished", end="", flush=True)
        os._exit({code})
    """
    scripts.python(source, code=code)
    run = Monitor(scripts.run.folder).poll()
    assert (run.status, run.exit_code, run.description.summary["loss"]) == (status, code, 1.0)
    assert scripts.run.console("stdout") == ["unfinished"]


def test_os_exit_keeps_a_step_that_waited_for_a_second_optimizer(scripts, record):
    script = scripts.write(
        TRAINING,
        """
        import os
        other = torch.nn.Linear(4, 1)
        second = torch.optim.SGD(other.parameters(), lr=0.01)
        train_step()
        second.step()
        train_step()
        os._exit(0)
        """,
    )
    assert [event.step for event in record(script).events("step")] == [1, 2]


def test_the_exit_waits_for_no_thread_of_trackers(scripts, record):
    script = scripts.write(
        TRAINING,
        """
        import threading
        train_step()
        print(*sorted((one.name, one.daemon) for one in threading.enumerate()))
        """,
    )
    assert record(script).outputs == ["('MainThread', False) ('tracker-heartbeat', True)\n"]


def test_a_child_that_outlives_the_job_does_not_hold_up_tracker_run(cli, tmp_path):
    os.mkfifo(tmp_path / "gate")
    daemon = "import os\nif not os.fork(): os.closerange(0, 3), open('gate').close()"
    try:
        assert "finished" in cli("run", "--", sys.executable, "-c", daemon).stderr
    finally:
        (tmp_path / "gate").open("w").close()  # returns only if the child is still there
