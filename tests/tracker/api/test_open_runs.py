"""Several runs that are open in one process, with a supervisor and without."""

import signal
import sys

import pytest

from tests.support.command_line import torchrun
from tests.support.scripts import TRAINING, warnings
from tests.support.wandb_client import QUIET, offline_environment
from tracker.monitor import Monitor
from tracker.runners.probe.events import AlertEvent, ExceptionEvent, MetricsEvent, StepEvent

TWO = """
import os, sys, tracker
a = tracker.init(name="a", config={"of": "a"})
b = tracker.init(name="b", config={"of": "b"}, reinit="create_new")
"""


@pytest.fixture(params=["alone", "supervised"])
def start(request, scripts):
    """Runs a script, and returns its runs by name."""

    def run(*parts, ranks=0, code=0):
        script = scripts.write(*parts)
        command = torchrun(ranks, script) if ranks else [sys.executable, script]
        if request.param == "supervised":
            command = [sys.executable, "-m", "tracker", "run", "--", *command]
            code = code if code >= 0 else 128 - code
        run.done = scripts.start(command, code=code)
        runs = {one.description.name: one for one in scripts.runs}
        assert len(runs) == len(scripts.runs)
        return runs

    return run


def statuses(runs):
    return {name: Monitor(run.folder).poll().status.value for name, run in runs.items()}


def test_each_run_logs_to_its_own_and_the_module_to_the_one_that_wandb_would(start):
    runs = start(
        TWO,
        """
        c = tracker.init(name="c", settings=tracker.Settings(reinit="create_new"))
        assert tracker.run is a and tracker.init(reinit="return_previous") is c
        for step in range(2):
            a.log({"x": step}), b.log({"x": 10 + step}), c.log({"x": 20 + step})
        tracker.log({"x": 2})
        tracker.config.more = b.summary["best"] = 1
        c.finish(exit_code=3)
        tracker.finish()
        assert tracker.run is None
        b.log({"x": 12})
        d = tracker.init(name="d", reinit="finish_previous")
        assert tracker.run is d
        b.log({"x": 13}), tracker.log({"x": 30})
        """,
    )
    logged = {name: [values["x"] for _, values in run.metrics] for name, run in runs.items()}
    assert logged == {"a": [0, 1, 2], "b": [10, 11, 12], "c": [20, 21], "d": [30]}
    assert [step for step, _ in runs["b"].metrics] == [0, 1, 2]
    a, b = runs["a"].description, runs["b"].description
    assert (a.config, a.summary) == ({"of": "a", "more": 1}, {"x": 2})
    assert (b.config, b.summary) == ({"of": "b"}, {"x": 12, "best": 1})
    assert b.command[-1].endswith("train.py")
    assert statuses(runs) == {"a": "finished", "b": "finished", "c": "failed", "d": "finished"}


def test_threads_and_children_keep_to_their_runs(start):
    runs = start("""
        import multiprocessing, tracker
        from concurrent.futures import ThreadPoolExecutor

        def trial(n):
            with tracker.init(name=f"t{n}", reinit="create_new") as run:
                for _ in range(50):
                    run.log({"n": n})

        def child(run):
            run.log({"n": 8})
            trial(9)

        if __name__ == "__main__":
            list(ThreadPoolExecutor(3).map(trial, range(6)))
            tracker.init(name="t7").log({"n": 7})
            beside = tracker.init(name="t8", reinit="create_new")
            process = multiprocessing.get_context("spawn").Process(target=child, args=(beside,))
            process.start(), process.join()
    """)
    logged = {name: [values["n"] for _, values in run.metrics] for name, run in runs.items()}
    assert logged == {f"t{n}": [n] * 50 for n in (*range(6), 9)} | {"t7": [7], "t8": [8]}
    assert set(statuses(runs).values()) == {"finished"}


def test_a_failure_ends_the_runs_that_are_open_and_no_other(start):
    done = "tracker.init(name='c', reinit='create_new').finish()"
    runs = start(TWO, done, "a.log({'x': 1}); b.log({'x': 1}); b.log({'x': 2}); {}['key']", code=1)
    assert statuses(runs) == {"a": "failed", "b": "failed", "c": "finished"}
    assert runs["b"].description.summary == {"x": 2}
    assert len(runs["b"].events(ExceptionEvent)) == 1


def test_a_kill_loses_no_value_of_either(start):
    runs = start(
        TWO, "a.log({'x': 1}); b.log({'x': 2}); os.kill(os.getpid(), 9)", code=-signal.SIGKILL
    )
    assert (runs["a"].metrics, runs["b"].metrics) == ([(0, {"x": 1})], [(0, {"x": 2})])
    assert statuses(runs)["b"] == statuses(runs)["a"] != "finished"


def test_a_run_beside_another_is_resumed_by_either_id(start):
    runs = start("""
        import tracker
        tracker.init(name="a")
        with tracker.init(name="b", id="mine", reinit="create_new") as run:
            run.log({"x": 0})
        for x, given in enumerate(["mine", run.id], 1):
            with tracker.init(id=given, resume="must", reinit="create_new") as run:
                run.log({"x": x})
    """)
    assert runs["b"].metrics == [(x, {"x": x}) for x in range(3)]
    assert statuses(runs) == {"a": "finished", "b": "finished"}


def test_the_modules_calls_never_land_in_a_run_that_is_apart(scripts):
    done = scripts.python("""
        import tracker
        tracker.setup(tracker.Settings(reinit="create_new"))
        run = tracker.init(name="apart")
        assert tracker.run is None
        tracker.log({"x": 1})
    """)
    assert [run.metrics for run in scripts.runs] == [[], [(0, {"x": 1})]]
    assert len(warnings(done)) == 1


@pytest.mark.heavy
def test_ranks_share_runs_of_one_name_and_the_first_gets_the_steps(start):
    runs = start(
        "import time, torch.distributed as dist; dist.init_process_group('gloo')",
        TRAINING,
        """
        import os, tracker
        rank, wrapped = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(model)
        a = tracker.init(name="a", reinit="create_new")
        own = tracker.init(name="first", reinit="create_new") if rank == 0 else None
        b = tracker.init(name="b", reinit="create_new")
        for _ in range(2):
            train_step(wrapped)
            a.log({"x": rank}), b.log({"x": 10 + rank}), own and own.log({"x": 20})
        b.finish()
        dist.barrier()
        """,
        ranks=2,
    )
    assert [runs[name].ranks(StepEvent) for name in ("a", "b")] == [[0, 0, 1, 1], []]
    logged = {(rank, e.train_step, e.values["x"]) for rank, e in runs["b"].ranked(MetricsEvent)}
    assert logged == {(0, 1, 10), (0, 2, 10), (1, 1, 11), (1, 2, 11)}
    assert runs["first"].ranks(MetricsEvent) == [0, 0]
    assert statuses(runs) == dict.fromkeys(("a", "b", "first"), "finished")
    assert [Monitor(run.folder).poll().findings for run in runs.values()] == [()] * 3


@pytest.mark.heavy
def test_the_open_runs_of_the_real_client_stay_apart(cli, scripts, tmp_path):
    source = """
        a = wandb.init(name="a", mode="offline", settings=quiet)
        b = wandb.init(name="b", mode="offline", settings=quiet, reinit="create_new")
        wandb.log({"x": 1}), b.log({"x": 2})
        b.config.depth, b.summary["best"] = 3, 4
        wandb.alert("High", "It is.", wandb.AlertLevel.WARN)
        a.finish(), b.log({"x": 5}), b.finish()
    """
    with offline_environment(tmp_path) as env:
        cli("run", "--", sys.executable, scripts.write(QUIET, source), env=env)
    a, b = scripts.runs
    assert [(e.title, e.severity, e.step) for e in a.events(AlertEvent)] == [("High", "warning", 0)]
    assert (a.metrics, b.metrics) == ([(0, {"x": 1})], [(0, {"x": 2}), (1, {"x": 5})])
    assert (a.description.config, a.description.summary) == ({}, {"x": 1})
    assert (b.description.config, b.description.summary) == ({"depth": 3}, {"x": 5, "best": 4})
