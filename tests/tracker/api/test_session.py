import math
import signal

import pytest

from tests.support.scripts import warnings
from tracker.runners.probe.events import ExitEvent, MetricsEvent, SystemEvent

INIT = "import tracker\nrun = tracker.init(name='first')\n"


def test_logging_imports_no_heavy_library(scripts):
    done = scripts.python(
        INIT,
        """
        import sys
        tracker.log({"loss": 1.0, "note": "text"})
        tracker.finish()
        print(sorted({"torch", "numpy", "duckdb", "pandas"} & set(sys.modules)))
        """,
    )
    assert done.stdout == "[]\n"


def test_a_lone_script_is_rank_zero_of_a_run_of_its_own(scripts):
    scripts.python("""
        import tracker
        tracker.init(project="p", name="n", config={"lr": 0.1}, tags=["a"], notes="x", group="g")
        tracker.log({"loss": 2.0, "eval": {"top": {"1": 0.5}}})
        tracker.log({"loss": 1.0})
        tracker.finish()
    """)
    run, told = scripts.run, scripts.run.description
    assert (told.project, told.name, told.tags, told.notes, told.group) == (
        "p",
        "n",
        ["a"],
        "x",
        "g",
    )
    assert told.config == {"lr": 0.1}
    assert told.command[-1].endswith("train.py")
    assert told.summary == {"loss": 1.0, "eval.top.1": 0.5}
    assert run.metrics == [(0, {"loss": 2.0, "eval.top.1": 0.5}), (1, {"loss": 1.0})]
    assert set(run.ranks(MetricsEvent)) == {0}
    assert [event.code for event in run.events(ExitEvent)] == [0]
    usage = run.events(SystemEvent)[-1]
    assert usage.pid is None
    assert usage.values["memory_bytes"] > 1e6
    assert usage.values["cpu_percent"] >= 0


def test_steps_are_counted_as_wandb_counts_them(scripts):
    scripts.python(
        INIT,
        """
        tracker.log({"a": 0}, commit=False)
        tracker.log({"a": 1})
        tracker.log({"a": 2}, step=10)
        tracker.log({"a": 3})
        tracker.log({"a": 4}, step=20, commit=True)
        tracker.log({"a": 5}, step=3.0)
        tracker.log({"a": 6}, step="soon")
        assert run.step == 22
        """,
    )
    assert [step for step, _ in scripts.run.metrics] == [0, 0, 10, 10, 20, 3, 21]


def test_nothing_is_lost_to_kill_9(scripts):
    scripts.python(
        INIT,
        """
        import os
        for step in range(1000):
            tracker.log({"loss": step / 2})
        os.kill(os.getpid(), 9)
        """,
        code=-signal.SIGKILL,
    )
    assert scripts.run.metrics == [(step, {"loss": step / 2}) for step in range(1000)]


def test_what_cannot_be_logged_warns_once_and_the_rest_is_kept(scripts, snapshot):
    done = scripts.python(
        INIT,
        """
        class Hostile:
            def item(self):
                raise RuntimeError
        loop = {}
        loop["again"] = loop
        for _ in range(3):
            tracker.log({"thing": object(), "none": None, "complex": 1j, "hostile": Hostile(),
                         "loop": loop, "nan": float("nan"), "low": float("-inf"), 7: True,
                         "huge": 10**5000})
            tracker.log(0.5)
        """,
    )
    kept = {"nan": pytest.approx(math.nan, nan_ok=True), "low": -math.inf, "7": 1, "huge": math.inf}
    assert scripts.run.metrics == [(step, kept) for step in range(3)]
    assert warnings(done) == snapshot
    assert "Traceback" not in done.stderr


def test_the_summary_is_written_without_finish_and_follows_define_metric(scripts):
    scripts.python(
        INIT,
        """
        tracker.define_metric("val/*", summary="min")
        tracker.define_metric("acc", summary="max,mean")
        tracker.define_metric("noise", summary="none")
        for value in (float("nan"), 1.0, 3.0):
            tracker.log({"val/loss": value, "loss": value, "noise": 1})
        for value in (1, 4, 1):
            tracker.log({"acc": value})
        run.summary["best"] = {"epoch": 3}
        assert tracker.summary["loss"] == 3.0
        """,
    )
    wanted = {"val/loss": 1.0, "loss": 3.0, "acc.max": 4, "acc.mean": 2.0, "best": {"epoch": 3}}
    assert scripts.run.description.summary == wanted


def test_a_run_is_edited_while_it_runs_and_secrets_stay_out(scripts):
    scripts.python("""
        import tracker
        tracker.config.early = 1
        run = tracker.init(config={"hf_token": "swordfish", "skip": 0}, tags=["a", "b"],
                           config_exclude_keys=["skip"], job_type="train")
        tracker.config.lr = 0.1
        run.config.update({"db": {"password": "swordfish"}}, allow_val_change=True)
        run.name, run.notes, run.tags = "renamed", "later", ("b", "c")
        assert tracker.config.hf_token == "swordfish"
    """)
    told = scripts.run.description
    assert (told.name, told.notes, told.tags) == ("renamed", "later", ["b", "c"])
    secrets = {"hf_token": "***", "db": {"password": "***"}}
    assert told.config == {"early": 1, "job_type": "train", "lr": 0.1} | secrets


def test_each_init_and_finish_is_a_run_of_its_own(scripts):
    done = scripts.python("""
        import os, tracker
        before = dict(os.environ)
        for trial in range(2):
            with tracker.init(name=f"trial{trial}") as run:
                tracker.log({f"loss{trial}": trial})
                print("in", trial)
            print("between")
        assert tracker.run is None and dict(os.environ) == before
        tracker.log({"late": 1})
        run.log({"late": 1})
        try:
            with tracker.init(name="failing"):
                raise KeyError
        except KeyError:
            pass
    """)
    *trials, failing = scripts.runs
    for number, run in enumerate(trials):
        assert run.description.name == f"trial{number}"
        assert run.description.summary == {f"loss{number}": number}
        assert run.metrics == [(0, {f"loss{number}": number})]
        assert run.console("stdout") == [f"in {number}"]
    assert [[e.code for e in run.events(ExitEvent)] for run in scripts.runs] == [[0], [0], [1]]
    assert failing.metrics == []
    assert len(warnings(done)) == 1


def test_a_second_init_returns_the_open_run_unless_told_to_finish_it(scripts):
    scripts.python(
        INIT,
        """
        assert tracker.init(name="ignored") is run
        assert tracker.init(name="second", reinit=True) is not run
        """,
    )
    assert [run.description.name for run in scripts.runs] == ["first", "second"]


def test_logging_before_init_loses_nothing(scripts):
    scripts.python("import tracker; tracker.log({'a': 1}); tracker.init(name='late')")
    assert (scripts.run.description.name, scripts.run.metrics) == ("late", [(0, {"a": 1})])


def test_a_resumed_run_goes_on_where_it_stopped(scripts):
    scripts.python("""
        import tracker
        run = tracker.init(id="job-1", resume="allow", name="n", config={"lr": 1}, tags=["a"])
        assert not run.resumed
        tracker.log({"loss": 2.0}, step=41)
    """)
    scripts.python("""
        import tracker
        run = tracker.init(id="job-1", resume="must", config={"more": 2})
        assert run.resumed and (run.step, run.config.lr, run.summary["loss"]) == (42, 1, 2.0)
        tracker.log({"loss": 1.0})
    """)
    run, told = scripts.run, scripts.run.description
    assert run.folder.id == "job-1"
    assert run.metrics == [(41, {"loss": 2.0}), (42, {"loss": 1.0})]
    assert (told.name, told.tags, told.config) == ("n", ["a"], {"lr": 1, "more": 2})
    assert sorted(w.attempt for w in run.writers if w.role == "rank") == [0, 1]
    refused = scripts.python("import tracker; tracker.init(id='job-1', resume='never')", code=1)
    assert "UsageError" in refused.stderr and "'job-1'" in refused.stderr


@pytest.mark.parametrize("options", ["id='../out'", "id='new', resume='must'"])
def test_an_id_that_cannot_be_used_is_refused(scripts, options, snapshot):
    done = scripts.python(f"import tracker; tracker.init({options})", code=1)
    assert done.stderr.splitlines()[-1].replace(str(scripts.data.path), "DATA") == snapshot
    assert not scripts.data.path.exists()


def test_a_disabled_run_works_and_writes_nothing(scripts):
    done = scripts.python("""
        import os, tracker
        run = tracker.init(mode="disabled", config={"lr": 1})
        tracker.log({"loss": 1.0})
        assert run.disabled and tracker.config.lr == 1 and run.summary["loss"] == 1.0
        tracker.finish()
    """)
    assert done.stderr == ""
    assert not scripts.data.path.exists()


def test_the_job_goes_on_where_the_data_folder_cannot_be_made(scripts):
    scripts.data.path.write_text("a file is in the way")
    done = scripts.python(INIT, "tracker.log({'a': 1}); tracker.finish(); print('trained')")
    assert done.stdout == "trained\n"
    assert done.stderr.count("\n") == 1
    assert str(scripts.data.path) in done.stderr


def test_unsupported_calls_say_so_once(scripts, snapshot):
    done = scripts.python("""
        import tracker as wandb
        run = wandb.init(entity="team", settings=wandb.Settings(quiet=True), monitor_gym=True)
        def show(cloud: wandb.Object3D | None): ...
        for _ in range(2):
            artifact = wandb.Artifact("model", type="model")
            artifact.add_file("model.pt")
            run.log_artifact(artifact).wait()
            cloud = wandb.Object3D([[0, 0, 0]])
            wandb.log({"cloud": cloud, "loss": 1})
            wandb.agent(wandb.sweep({}), print)
        assert isinstance(cloud, wandb.Object3D) and not hasattr(wandb, "nonsense")
    """)
    assert warnings(done) == snapshot
    assert scripts.run.metrics == [(0, {"loss": 1}), (1, {"loss": 1})]
