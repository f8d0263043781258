"""`import tracker` under `tracker run`, in a Python that has no package at all."""

import ast
import sys
import textwrap
import venv

import pytest

from tests.frameworks.case import JOBS
from tests.support.command_line import ROOT
from tests.support.environments import environment
from tests.support.scripts import warnings
from tracker.runners.probe.events import AlertEvent, FileEvent, MediaEvent, StepEvent
from tracker.runners.process.injection import API_FILES

EVERY_CALL = """
import multiprocessing, pathlib, sys
import tracker as wandb
from tracker.errors import UsageError

def child(run):
    run.log({"child": 1}, step=7)

if __name__ == "__main__":
    wandb.login()
    run = wandb.init(project="p", config={"lr": 0.1}, settings=wandb.Settings(quiet=True))
    wandb.define_metric("loss", step_metric="tokens", summary="min")
    table = wandb.Table(columns=["x", "y"], data=[[1, 2]])
    wandb.log({"loss": 0.5, "text": "hi", "spread": wandb.Histogram([1, 2, 2]), "table": table})
    wandb.log({"loss": 0.7, "line": wandb.plot.line(table, "x", "y")})
    wandb.log({"sound": wandb.Audio([0.0, 0.5], sample_rate=8000)})
    wandb.alert("Done", "It is.", wandb.AlertLevel.WARN)
    pathlib.Path("notes.txt").write_text("kept")
    wandb.save("notes.txt")
    wandb.watch([])
    process = multiprocessing.get_context("spawn").Process(target=child, args=(run,))
    process.start(), process.join()
    with wandb.init(name="beside", reinit="create_new") as other:
        other.log({"apart": 1})
    wandb.finish()
    for name in ("Api", "sql", "assert_equivalent"):
        try:
            getattr(wandb, name)
        except ImportError as error:
            assert "gives the job only the calls that log" in str(error), error
        else:
            sys.exit(name)
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    return folder / "bin" / "python"


@pytest.fixture
def job(cli, scripts, bare):
    def run(*parts, python=bare, path=""):
        return cli("run", "--", python, scripts.write(*parts), env={"PYTHONPATH": str(path)})

    return run


def check_every_call(done, scripts):
    first, beside = scripts.runs
    assert first.metrics == [(0, {"loss": 0.5}), (1, {"loss": 0.7}), (7, {"child": 1})]
    kinds = {event.key: event.kind for event in first.events(MediaEvent)}
    assert [kinds[key] for key in ("text", "spread", "table", "line", "sound")] == [
        *("text", "histogram", "table", "figure", "audio")
    ]
    assert [event.title for event in first.events(AlertEvent)] == ["Done"]
    assert {event.name for event in first.events(FileEvent)} == {"notes.txt"}
    assert (first.description.config, first.description.summary["loss"]) == ({"lr": 0.1}, 0.5)
    assert beside.metrics == [(0, {"apart": 1})]
    assert not [line for line in warnings(done) if "cannot" in line or "unrecorded" in line]


def test_every_call_that_logs_works_and_the_others_say_why_not(job, scripts):
    check_every_call(job(EVERY_CALL), scripts)


@pytest.mark.heavy
def test_so_it_is_on_the_oldest_python_and_torch(job, scripts):
    trains = """
        import torch
        model = torch.nn.Linear(2, 1)
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """
    source = EVERY_CALL.replace(
        "    wandb.watch([])", textwrap.indent(textwrap.dedent(trains), " " * 4)
    )
    check_every_call(job(source, python=environment("oldest").python), scripts)
    assert [event.step for event in scripts.runs[0].events(StepEvent)] == [1]


def test_the_path_gains_nothing_else_and_a_run_is_resumed(job, scripts):
    scripts.python("import tracker; tracker.init(id='a', config={'n': 2}).log({'x': 1}, step=41)")
    done = job("""
        import importlib.util, tracker
        run = tracker.init(id="a", resume="must")
        print(run.step, run.config.n, importlib.util.find_spec("click"))
    """)
    assert done.stdout == "42 2 None\n"


@pytest.mark.parametrize("file", ["tracker.py", "tracker/__init__.py", "tracker/byte/track.py"])
def test_a_jobs_own_module_of_that_name_is_left_alone(job, tmp_path, file):
    (own := tmp_path / "vision" / file).parent.mkdir(parents=True)
    own.write_text("print('theirs')")
    name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    done = job(f"""
        import sys
        sys.path.append("vision")
        import {name}
        print(hasattr(tracker, "init"))
    """)
    assert done.stdout == "theirs\nFalse\n"


def test_a_folder_of_outputs_of_that_name_is_no_module(job, scripts, tmp_path):
    (outputs := tmp_path / "vision" / "tracker").mkdir(parents=True)
    (outputs / "boxes.csv").touch()
    job("import sys; sys.path.insert(0, 'vision'); import tracker; tracker.log({'a': 1})")
    assert scripts.run.metrics == [(0, {"a": 1})]


def test_another_release_keeps_its_command_and_the_script_gets_this_ones_calls(
    job, scripts, tmp_path
):
    venv.create(tmp_path / "venv", symlinks=True)
    other = next(tmp_path.glob("venv/lib/*/site-packages")) / "tracker"
    (other / "runners" / "probe").mkdir(parents=True)
    (other / "__init__.py").write_text("print('other')")
    (other / "__main__.py").write_text("print('command')")
    source = """
        import subprocess, sys, tracker
        tracker.log({"a": 1})
        subprocess.run([sys.executable, "-m", "tracker"])
        try:
            import tracker.testing
        except ImportError as error:
            print("is another release" in str(error))
    """
    assert job(source, python=tmp_path / "venv/bin/python").stdout == "other\ncommand\nTrue\n"
    assert scripts.run.metrics == [(0, {"a": 1})]


def test_the_same_release_is_used_whole(job):
    done = job(
        "import tracker.logs.reader; print(tracker.__file__)", python=sys.executable, path=ROOT
    )
    assert done.stdout == f"{ROOT}/tracker/__init__.py\n"


def test_the_copy_imports_only_itself_except_to_start_a_run_with_no_supervisor():
    package = ROOT / "tracker"
    files = {file for pattern in API_FILES for file in package.glob(pattern)}
    needs_more = set()
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.ImportFrom):
                base = file.parents[node.level - 1] if node.level else ROOT
                target = base.joinpath(*(node.module or "").split("."))
                is_copied = {target.with_suffix(".py"), target / "__init__.py"} & files
                is_probe = target.is_relative_to(package / "runners" / "probe")
                if target.is_relative_to(package) and not (is_copied or is_probe):
                    needs_more.add(file.name)
    assert needs_more == {"pytest_plugin.py", "launch.py", "standalone.py", "watcher_process.py"}


@pytest.mark.heavy
def test_the_workers_of_a_running_ray_cluster_import_it_too(scripts):
    source = """
        import ray, tracker

        @ray.remote
        def task(beside):
            tracker.log({"worker": 1}), beside.log({"apart": 2})
            return tracker.__file__

        tracker.init(name="main")
        beside = tracker.init(name="beside", reinit="create_new")
        ray.init()
        assert "_tracker_api" in ray.get(task.remote(beside))
    """
    python = environment("trainers").python
    command = [sys.executable, "-m", "tracker", "run", "--", python, scripts.write(source)]
    scripts.start([python, JOBS / "on_loopback.py", "--cluster", *command], env={"PYTHONPATH": ""})
    assert [run.metrics for run in scripts.runs] == [[(0, {"worker": 1})], [(0, {"apart": 2})]]
