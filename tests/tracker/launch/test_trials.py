"""Sweeps under a real `tracker run`."""

import shlex
import sys

import pytest

from tests.support.command_line import torchrun
from tests.support.nodes import Machine
from tests.support.scripts import Logged
from tests.support.supervised import Supervised, eventually, python_job
from tracker.monitor import Monitor

TOOLS = """
import copy, os, sys, torch
from torch import nn

def make(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))

def fit(model, optimizer, steps, scale=1.0):
    for _ in range(steps):
        x = torch.randn(8, 3)
        optimizer.zero_grad()
        (scale * (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
        optimizer.step()

def train(model, lr=0.01, steps=3, scale=1.0):
    fit(model, torch.optim.Adam(model.parameters(), lr), steps, scale)
    return model
"""


def runs_of(data):
    runs = [Monitor(folder).poll() for folder in data.runs()]
    return sorted(runs, key=lambda run: (len(run.description.name), run.description.name))


def facts(data):
    return [(run.description.name, run.status, run.attempts, run.updates) for run in runs_of(data)]


def alarms(data):
    found = ((run, finding) for run in runs_of(data) for finding in run.findings)
    return [(run.description.name, one.kind, one.step) for run, one in found if one.is_alarm]


def events(data, run, kind):
    return Logged(data.run(run.run_id)).events(kind)


def test_each_trial_of_an_unedited_loop_is_a_run_with_its_own_findings(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        import tracker
        kept = []
        for number, lr in enumerate((0.1, 0.2, 0.3, 0.4)):
            model = make(4 + number)
            kind = torch.optim.Adam if number % 2 else torch.optim.SGD
            optimizer = kind(model.parameters(), lr / 10)
            tracker.log({"before": number})
            fit(model, optimizer, 2)
            fit(model, optimizer, 1, float("nan") if number in (1, 2) else 1.0)
            torch.save(model.state_dict(), "best.pt")
            make(4 + number).load_state_dict(torch.load("best.pt"))
            tracker.log({"after": number})
            kept.append((model, optimizer))
        """,
    )
    options = ["--fail-on", "error", "--tag", "swept", "--silence", "straggler"]
    done = cli("run", *options, "--", sys.executable, script, code=123)
    names = ["train", "train-2", "train-3", "train-4"]
    assert facts(data) == [(name, "finished", 1, 3) for name in names]
    assert alarms(data) == [("train-2", "non_finite", 3), ("train-3", "non_finite", 3)]
    for number, run in enumerate(runs_of(data)):
        told = run.description
        assert told.summary == {"before": number, "after": number}
        assert (told.tags, told.settings.silence) == (["swept"], ["straggler"])
        assert [event.train_step for event in events(data, run, "metrics")] == [0, 3]
        assert events(data, run, "step")[0].lr == pytest.approx((number + 1) / 100)
        assert run.coverage.parameters == 4
        assert done.stderr.count(f"Run {told.name} ({run.run_id}) finished") == 1
    assert sorted(path.name for path in (data.path / "runs").iterdir()) == sorted(
        run.run_id for run in runs_of(data)
    )


def test_training_that_goes_on_is_no_new_trial(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        def stage(build, **options):
            return train(build(), **options)

        def resumed():
            torch.save(model.state_dict(), "last.pt")
            again = make()
            again.load_state_dict(torch.load("last.pt"))
            return again

        def with_a_new_head():
            return nn.Sequential(*model[:2], nn.Linear(4, 1))

        def client():
            return copy.deepcopy(model)

        for build in (make, lambda: model, resumed, with_a_new_head, client, client):
            model = stage(build)
            first = globals().get("first", model)

        # A GAN whose generator has been trained by itself first.
        critic = nn.Linear(1, 1)
        own, its = (torch.optim.Adam(one.parameters()) for one in (model, critic))
        for _ in range(3):
            fit(lambda x: critic(model(x).detach()), its, 1)
            fit(lambda x: critic(model(x)), own, 1)

        for _ in range(2):  # a search for an adversarial input
            noise = torch.zeros(3, requires_grad=True)
            fit(lambda x: model(x + noise), torch.optim.SGD([noise], 0.1), 1)
        """,
    )
    cli("run", "--", sys.executable, script)
    assert len(data.runs()) == 1


def test_clients_that_are_given_a_servers_weights_by_hand_are_one_run(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        server = make()
        for lr in (0.01, 0.01, 0.005, 0.005):
            client = make()
            for own, shared in zip(client.parameters(), server.parameters()):
                own.data.copy_(shared.data)
            for own, shared in zip(train(client, lr).parameters(), server.parameters()):
                shared.data.lerp_(own.data, 0.5)
        """,
    )
    cli("run", "--", sys.executable, script)
    assert facts(data) == [("train", "finished", 1, 12)]


def test_each_init_and_finish_is_a_run_with_its_own_ending(scripts, cli, data):
    script = scripts.write("""
        import tracker
        for number in range(3):
            run = tracker.init(name=f"t{number}", config={"n": number, f"only{number}": 1})
            tracker.log({"accuracy": number})
            print(run.id)
            tracker.finish(exit_code=number % 2)
    """)
    done = cli("run", "--project", "given", "--", sys.executable, script)
    runs = runs_of(data)
    assert done.stdout.split() == [run.run_id for run in runs]
    assert [run.status for run in runs] == ["finished", "failed", "finished"]
    for number, run in enumerate(runs):
        told = run.description
        assert (told.name, told.project) == (f"t{number}", "given")
        assert told.config == {"n": number, f"only{number}": 1}
        assert told.summary == {"accuracy": number}
        assert Logged(data.run(run.run_id)).metrics == [(0, {"accuracy": number})]
        assert Logged(data.run(run.run_id)).console("stdout") == [run.run_id]


def test_a_later_trial_is_watched_live_and_its_hang_is_its_own(tmp_path, cli, data):
    job = python_job(tmp_path, TOOLS + "train(make())\ntrain(make())\ntime.sleep(600)")
    with Supervised(cli, data, "--hang-timeout", "5", "--on-hang", "kill", "--", *job) as run:
        assert run.wait() == 124, run.output
    assert facts(data) == [("job", "finished", 1, 3), ("job-2", "hung", 1, 3)]
    assert alarms(data) == [("job-2", "hang", 4)]


def test_a_shell_loop_makes_trials_but_a_retry_and_a_resume_are_attempts(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        model = make()
        if "--resume" in sys.argv:
            model.load_state_dict(torch.load("last.pt"))
        train(model, float(sys.argv[1]))
        torch.save(model.state_dict(), "last.pt")
        if sys.argv[1] == "0.2" and not os.path.exists("failed"):
            os.mkdir("failed")
            raise OSError("once")
        """,
    )
    python = shlex.join([sys.executable, str(script)])
    loop = f"for lr in 0.1 0.2; do {python} $lr || {python} $lr; done; {python} 0.2 --resume"
    cli("run", "--", "sh", "-c", loop)
    assert facts(data) == [("train", "finished", 1, 3), ("train-2", "finished", 3, 3)]


def test_ranks_go_from_trial_to_trial_together_where_rank_0_alone_calls_init(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        import time, tracker, torch.distributed as dist
        dist.init_process_group("gloo")
        leads = dist.get_rank() == 0
        for _ in range(2):
            model = train(nn.parallel.DistributedDataParallel(make()))
        for name in (None, "train-3", "train-4"):
            if leads:
                tracker.init(name=name)
            dist.barrier()
            if name == "train-3":  # the same model, and a run of its own because the script says so
                train(model, steps=2)
            if leads:
                tracker.finish()
        dist.barrier()
        del model
        dist.barrier()
        """,
    )
    cli("run", "--fail-on", "warning", "--", *torchrun(2, script))
    steps = [[member.steps for member in run.members] for run in runs_of(data)]
    assert steps == [[3, 3], [3, 3], [2, 2], [0]]
    assert {(run.status, run.attempts) for run in runs_of(data)} == {("finished", 1)}


@pytest.mark.parametrize("is_shared", [True, False])
def test_workers_at_the_same_time_are_one_attempt_or_a_trial_each(scripts, cli, data, is_shared):
    script = scripts.write(
        TOOLS,
        f"""
        def work(steps, model, together):
            model = model or make()
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            together.wait()
            fit(model, optimizer, steps)

        torch.optim.SGD(make().parameters(), 0.01)  # its imports, once for all
        context = torch.multiprocessing.get_context("fork")
        given = make().share_memory() if {is_shared} else None, context.Barrier(3)
        workers = [context.Process(target=work, args=(n, *given)) for n in (20, 30, 40)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        """,
    )
    cli("run", "--fail-on", "warning", "--", sys.executable, script)
    runs = runs_of(data)
    ranks = [[m for m in run.members if m.rank is not None] for run in runs]
    assert [[m.rank for m in own] for own in ranks] == ([[0, 1, 2]] if is_shared else [[0]] * 3)
    assert sorted(m.steps for own in ranks for m in own) == [20, 30, 40]
    assert {(run.status, run.attempts) for run in runs} == {("finished", 1)}


def test_trials_are_shipped_through_a_storage(tmp_path, scripts, cli, data):
    script = scripts.write("""
        import tracker
        for name in "ab":
            with tracker.init(name=name) as run:
                tracker.log({name: 1})
                open(run.dir + "/model", "w").write(name)
    """)
    with Machine(tmp_path, "node") as node:
        node.start("--storage", tmp_path / "storage", "--", sys.executable, script)
        assert node.wait() == 0, node.output
    assert sorted(file.read_text() for file in node.data.path.glob("runs/*/files/*")) == ["a", "b"]
    cli("sync", "--storage", tmp_path / "storage", env={"TMPDIR": str(node.disk)})
    for folder in (node.data, data):
        told = [(run.status, run.description.summary) for run in runs_of(folder)]
        assert told == [("finished", {"a": 1}), ("finished", {"b": 1})]
    for run in runs_of(data)[::-1]:  # the storage keeps them, and they stay deleted here
        cli("delete", run.run_id, "--yes")
        for note in data.path.glob("runs/*/fetched.json"):
            note.unlink()
        cli("sync", "--storage", tmp_path / "storage", env={"TMPDIR": str(node.disk)})
        assert run.run_id not in [folder.id for folder in data.runs()]


@pytest.mark.parametrize("size", [1, 2])
def test_tasks_of_srun_are_one_run_only_if_they_join_one_group(tmp_path, data, size):
    job = python_job(
        tmp_path,
        f"""
        task = int(os.environ["SLURM_PROCID"])
        become_rank(task % {size}, {size}).emit(events.StepEvent(step=1, loss=float(task)))
        announce(task)
        wait_for("go")
        sys.exit(3 * task * ({size} == 1))
        """,
    )
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    with (
        Machine(tmp_path, "first", data.path, SLURM_PROCID="0", **step) as first,
        Machine(tmp_path, "second", data.path, SLURM_PROCID="1", **step) as second,
    ):
        first.start("--", *job)
        second.start("--", *job)
        eventually(lambda: sum(len(run.members) for run in runs_of(data)) == 2)
        (tmp_path / "go").touch()
        assert (first.wait(), second.wait()) == (0, 3 * (size == 1))
    apart = [("job", "finished", 1, 1), ("job-task1", "failed", 1, 1)]
    assert facts(data) == (apart if size == 1 else apart[:1])
    assert [run.final_loss for run in runs_of(data)] == ([0.0, 1.0] if size == 1 else [0.5])


@pytest.mark.parametrize("pool", ["multiprocessing.Pool", "futures.ProcessPoolExecutor"])
def test_a_pools_worker_that_is_idle_or_is_ended_raises_no_alarm(scripts, cli, data, pool):
    script = scripts.write(
        TOOLS,
        f"""
        import multiprocessing, time
        from concurrent import futures

        def trial(steps):
            train(make(), steps=steps)

        torch.optim.SGD(make().parameters(), 0.01)
        with {pool}(1) as pool:
            list(pool.map(trial, [2, 3]))
            time.sleep(6)
        """,
    )
    cli("run", "--hang-timeout", "4", "--fail-on", "warning", "--", sys.executable, script)
    assert facts(data) == [("train", "finished", 1, 2), ("train-2", "finished", 1, 3)]


def test_sweeps_from_one_start_and_a_trial_that_fails_before_its_first_step(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        base = make()
        for lr in (0.01, 0.02):  # runs 1 and 2
            train(copy.deepcopy(base), lr, steps=1)

        def pretrain():
            model = nn.Linear(3, 1)
            fit(model, torch.optim.SGD(model.parameters(), 0.01), 2)
            torch.save(model.state_dict(), "pretrained.pt")

        def fine_tune(lr, width=3):
            model = nn.Linear(3, 1)
            model.load_state_dict(torch.load("pretrained.pt"))
            optimizer = torch.optim.SGD(model.parameters(), lr)
            fit(lambda x: model(x[:, :width]), optimizer, 4)

        pretrain()  # run 3, with its second stage
        for lr, width in ((0.01, 3), (0.02, 3), (0.03, 2)):
            fine_tune(lr, width)
        """,
    )
    cli("run", "--", sys.executable, script, code=1)
    endings = [(status, steps) for _, status, _, steps in facts(data)]
    assert endings == [*(("finished", steps) for steps in (1, 1, 6, 4)), ("failed", 0)]
    assert [(name, kind) for name, kind, _ in alarms(data)] == [("train-5", "crash")]


def test_tasks_under_one_supervisor_are_watched_and_end_each_in_its_own_way(tmp_path, cli, data):
    python_job(
        tmp_path,
        """
        task = int(os.environ["SLURM_PROCID"])
        become_rank().emit(events.StepEvent(step=1, loss=float(task)))
        sys.exit(task)
        """,
    )
    srun = tmp_path / "srun"
    step = "export SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2"
    srun.write_text(f'#!/bin/sh\n{step}\nSLURM_PROCID=0 "$@" &\nSLURM_PROCID=1 "$@"\nwait\nexit 1')
    srun.chmod(0o755)
    done = cli("run", "--", srun, sys.executable, "job.py", code=1, env={"TMPDIR": str(tmp_path)})
    assert facts(data) == [("job", "finished", 1, 1), ("job-task1", "failed", 1, 1)]
    assert all(f"Run {run.description.name} ({run.run_id})" in done.stderr for run in runs_of(data))


def test_a_kill_loses_nothing_of_a_process_whose_run_is_undecided(scripts, cli, data):
    script = scripts.write("""
        import os, sys, tracker
        tracker.log({"n": int(sys.argv[1])})
        print("about to load")
        if sys.argv[1] == "2":
            os.kill(os.getpid(), 9)
    """)
    python = shlex.join([sys.executable, str(script)])
    cli("run", "--", "sh", "-c", f"{python} 1; {python} 2", code=137)
    assert [(name, status) for name, status, *_ in facts(data)] == [
        ("train", "finished"),
        ("train-2", "killed"),
    ]
    for n, run in enumerate(runs_of(data), 1):
        logged = Logged(data.run(run.run_id))
        assert (logged.metrics, logged.console("stdout")) == ([(0, {"n": n})], ["about to load"])
    assert [(name, kind) for name, kind, _ in alarms(data)] == [("train-2", "crash")]


def test_a_kill_loses_nothing_that_was_logged_before_a_second_stage(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        import tracker
        model = train(make())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        tracker.log({"between": 1})
        os.kill(os.getpid(), 9)
        """,
    )
    cli("run", "--", sys.executable, script, code=137)
    assert facts(data) == [("train", "killed", 1, 3)]
    assert scripts.run.metrics == [(0, {"between": 1})]


def test_ranks_that_start_again_resume_if_one_of_them_loads(scripts, cli, data):
    script = scripts.write(
        TOOLS,
        """
        import torch.distributed as dist

        def work(rank, launch):
            torch.manual_seed(2 * launch + rank)
            store = f"file://{os.getcwd()}/store{launch}"
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            model = make()
            if launch == 2 and rank == 0:
                model.load_state_dict(torch.load("last.pt"))
            train(nn.parallel.DistributedDataParallel(model))
            if rank == 0:
                torch.save(model.state_dict(), "last.pt")
            dist.barrier()

        torch.optim.SGD(make().parameters(), 0.01)
        for launch in range(3):
            torch.multiprocessing.start_processes(work, (launch,), 2, start_method="fork")
        """,
    )
    cli("run", "--", sys.executable, script)
    assert facts(data) == [("train", "finished", 1, 3), ("train-2", "finished", 2, 3)]
