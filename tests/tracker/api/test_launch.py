import sys

from tests.support.command_line import torchrun
from tests.support.scripts import TRAINING, Logged
from tracker.runners.probe.events import (
    BaselineEvent,
    ExitEvent,
    MetricsEvent,
    ParametersEvent,
    StepEvent,
    SystemEvent,
)

EVERY_RANK = """
import os, tracker
rank = int(os.environ["RANK"])
run = tracker.init(name=f"rank{rank}", project="script", tags=["script"], config={"rank": rank})
"""


def test_steps_are_recorded_when_the_model_is_older_than_the_run(scripts, record):
    script = scripts.write(
        TRAINING,
        """
        import tracker
        for steps in (2, 3):
            train_step()
            tracker.init()
            for _ in range(steps):
                tracker.log({"loss": train_step()})
            tracker.finish()
        """,
    )
    record(script, probe=False)
    for run, steps in zip(scripts.runs, ([1, 2], [1, 2, 3]), strict=True):
        assert [event.step for event in run.events(StepEvent)] == steps
        assert [event.train_step for event in run.events(MetricsEvent)] == steps
        assert [values["loss"] for _, values in run.metrics] == [
            event.loss for event in run.events(StepEvent)
        ]
        assert [row.name for row in run.events(ParametersEvent)[0].rows] == ["weight", "bias"]
        assert len(run.events(BaselineEvent)) == len(run.events(ExitEvent)) == 1


def test_rank_zero_describes_the_run_and_the_others_add_what_it_lacks(scripts, record):
    script = scripts.write(
        "import torch.distributed as dist; dist.init_process_group('gloo')",
        EVERY_RANK,
        """
        dist.barrier()
        tracker.log({"loss": float(rank)} | ({"last_stage": 5} if rank else {}))
        dist.barrier()
        """,
    )
    record(script, ranks=2, probe=False)
    told = scripts.run.description
    assert scripts.run.ranks(MetricsEvent) == [0, 1]
    assert (told.name, told.config) == ("rank0", {"rank": 0})
    assert told.summary == {"loss": 0.0, "last_stage": 5}


def test_init_on_one_rank_alone_works(scripts, record):
    script = scripts.write("""
        import os, tracker
        if os.environ["RANK"] == "1":
            tracker.init(name="last", config={"lr": 1})
            tracker.log({"loss": 1.0})
    """)
    record(script, ranks=2, probe=False)
    told = scripts.run.description
    assert (told.name, told.config, told.summary) == ("last", {"lr": 1}, {"loss": 1.0})


def test_each_torchrun_is_one_run(scripts):
    script = scripts.write(EVERY_RANK, "tracker.log({'loss': rank})")
    for _ in range(2):
        scripts.start(torchrun(2, "--rdzv-id=always-the-same", script))
    assert [run.ranks(MetricsEvent) for run in scripts.runs] == [[0, 1], [0, 1]]


def test_ranks_started_by_hand_share_a_run_until_they_start_again(scripts):
    script = scripts.write(EVERY_RANK, "tracker.log({'loss': rank})")
    for rank in "0110":
        scripts.start([sys.executable, script], env={"RANK": rank, "WORLD_SIZE": "2"})
    assert [run.ranks(MetricsEvent) for run in scripts.runs] == [[0, 1], [0, 1]]


def test_under_tracker_run_the_command_line_counts_and_there_is_one_probe(scripts, cli):
    script = scripts.write(
        TRAINING,
        """
        import sys, tracker
        tracker.init(name="script", project="script", tags=["script"], config={"lr": 0.1})
        tracker.log({"loss": train_step()})
        tracker.finish()
        train_step()
        assert "tracker.runners.probe.startup" not in sys.modules
        """,
    )
    cli("run", "--name", "given", "--tag", "given", "--", sys.executable, script)
    run, told = scripts.run, scripts.run.description
    assert (told.name, told.project, told.tags) == ("given", "script", ["given", "script"])
    assert [event.step for event in run.events(StepEvent)] == [1, 2]
    assert run.ranks(MetricsEvent) == [0]


def test_spawned_children_are_the_ranks_of_their_drivers_run(scripts):
    scripts.python("""
        import torch, torch.distributed as dist, tracker

        def work(rank, run):
            run.log({"before": rank})
            dist.init_process_group("gloo", "file://" + run.dir + "/store", rank=rank, world_size=2)
            tracker.log({"within": tracker.config.lr})
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            run = tracker.init(config={"lr": 0.1})
            torch.multiprocessing.spawn(work, (run,), nprocs=2)
            tracker.log({"after": 1})
            tracker.finish()
    """)
    run = scripts.run
    logged = [(*event.values, rank) for rank, event in run.ranked(MetricsEvent)]
    wanted = [("before", None)] * 2 + [("within", 0), ("within", 1), ("after", None)]
    assert sorted(logged, key=str) == sorted(wanted, key=str)
    assert {w.attempt for w in run.writers if w.role == "rank"} == {0}
    assert {0, 1} <= {rank for rank, _ in run.ranked(SystemEvent)}


def test_a_child_of_a_lone_process_is_no_second_rank_zero(scripts, record):
    script = scripts.write("""
        import os, subprocess, sys, tracker
        tracker.init()
        tracker.log({"parent": 1})
        subprocess.check_call([sys.executable, "-c", "import tracker; tracker.log({'child': 1})"])
    """)
    run = Logged(record(script).folder)
    assert [(*e.values, rank) for rank, e in run.ranked(MetricsEvent)] == [
        ("parent", 0),
        ("child", None),
    ]
