import json
import platform
import shutil
import sys
import textwrap

import pytest

from tests.support.projects import Project, logs_of, setup, texts
from tests.support.scripts import TRAINING
from tests.support.wandb_client import QUIET, offline_environment
from tracker.analysis.changes import Changes
from tracker.runners.probe.instruments.code import files
from tracker.store import Store

LOGS = "import tracker\ntracker.init()\ntracker.log({'a': 1})\n"


@pytest.fixture
def project(cli):
    return Project(cli.cwd)


def test_a_job_records_its_own_files_as_they_were_and_its_own_packages(cli, data, project):
    script = """\
        import app.model, installed, editable.layer, tracker
        for name in ("app/train.py", "app/model.py", "conf/a.yaml"):
            open(name, "w").write("edited")
        HF_TOKEN = "hunter-1"
        tracker.init()
        tracker.log({"a": 1})
        tracker.finish()
        import app.late, app.my_secrets, os
        os.getenv("DEPTH"), os.getenv("MINE")
        os.kill(os.getpid(), 9)
    """
    own = {"app/train.py": script, "app/__init__.py": "", "app/model.py": "m = 1\n"}
    own |= {"app/late.py": "l = 1\n", "conf/a.yaml": "password: hunter-2\n"}
    own["go.sh"] = f"cd repo\n{sys.executable} -m app.train --config conf/a.yaml --data rows.json\n"
    unrecorded = {"app/my_secrets.py": "a = 'hunter-3'", "app/unused.py": "", "rows.json": "{}"}
    repo = Project(project.path / "repo").commit(own | unrecorded)
    origin = {
        "url": "https://me:hunter-4@example.com/a.git",
        "vcs_info": {"vcs": "git", "commit_id": "abc"},
    }
    project.write(
        {
            "site-packages/installed.py": "",
            "site-packages/My_Kernels-1.2+cu121.dist-info/direct_url.json": json.dumps(origin),
            "src/editable/layer.py": "e = 1\n",
        }
    )
    expected = {name: (repo.path / name).read_text() for name in own}
    variables = {
        "DEPTH": "3",
        "MINE": "hunter-5",
        "NCCL_ALGO": "Ring",
        "NCCL_TOKEN": "hunter-6hunter-6",
    }
    variables["PYTHONPATH"] = f"{project.path}/site-packages:{project.path}/src"
    cli("run", "--", "bash", "repo/go.sh", env=variables, code=137)

    recorded = setup(data)
    expected["app/train.py"] = expected["app/train.py"].replace("hunter-1", "***")
    expected |= {"conf/a.yaml": "password: ***\n", "editable/layer.py": "e = 1\n"}
    assert texts(recorded) == expected | {"app/my_secrets.py": None}
    assert next(iter(recorded.files.values())).path == "app/train.py"
    assert {path: one.note for path, one in recorded.files.items() if one.note} == {
        "app/my_secrets.py": files.SECRET
    }
    assert recorded.versions["my-kernels"] == "1.2+cu121 from git+https://***@example.com/a.git@abc"
    wanted = {"python": platform.python_version(), "$DEPTH": "3", "$NCCL_ALGO": "Ring"}
    assert recorded.environment.items() >= wanted.items()
    assert "hunter" not in logs_of(data)


def test_many_ranks_store_one_copy_and_torch_is_no_part_of_it(record, data, project):
    start = "import torch.distributed as dist, marked\ndist.init_process_group('gloo')\n"
    project.write({"train.py": start + TRAINING + "train_step()\n", "marked.py": "# only once\n"})
    recorded = record(project.path / "train.py", ranks=2)
    own = [path for path in setup(data).files if "tests/" not in path]  # not the launcher's
    assert own == ["marked.py", "train.py"]
    assert logs_of(data).count("only once") == 1
    assert recorded.events("environment", rank=1) == []
    assert setup(data).environment["torch"] == sys.modules["torch"].__version__


def test_each_trial_has_the_code_and_diff_and_so_has_each_restart(cli, data, project):
    sweep = "import tracker\nfor n in 'ab':\n  with tracker.init(name=n) as run: run.log({'a': 1})"
    project.commit({"sweep.py": ""}).write({"sweep.py": sweep})
    cli("run", "--", sys.executable, "sweep.py")
    for trial in (setup(data, "a"), setup(data, "b")):
        assert (texts(trial), list(trial.uncommitted)) == ({"sweep.py": sweep}, ["sweep.py"])

    script = "import tracker, part\ntracker.init(id='r', resume='allow').log({'a': 1})\n"
    project.commit({"sweep.py": sweep, "train.py": script, "part.py": "v = 0\n"})
    for version in (1, 0):
        project.write({"part.py": f"v = {version}\n"})
        cli("run", "--id", "r", "--", sys.executable, "-B", "train.py")
    first, last = setup(data, "r", 0), setup(data, "r")
    assert texts(first) == {"train.py": script, "part.py": "v = 1\n"}
    assert texts(last) == {"train.py": script, "part.py": "v = 0\n"}
    assert (list(first.uncommitted), last.uncommitted, last.other_code) == (["part.py"], {}, [0])


def test_a_plain_init_records_resumes_log_code_and_a_notebooks_cells(scripts, data, project):
    project.commit(
        {"train.py": "", "early.py": "a = 1\n", "extra/tool.py": "t\n", "extra/a.txt": "a\n"}
    )
    project.write({"extra/skipped.py": "", "extra/env/pyvenv.cfg": "", "extra/env/lib.py": ""})
    scripts.python("""
        import importlib, sys, time, types, early, tracker
        time.sleep(0.2)
        open("early.py", "w").write("a = 2\\n")
        with tracker.init(id="r") as run:
            run.log({"a": 1})
            run.log_code("extra", exclude_fn=lambda path, root: path == f"{root}/skipped.py")
        open("early.py", "w").write("a = 333\\n")
        importlib.reload(early)
        tracker.init(id="r", resume="must").log({"a": 1})
        tracker.finish()
        with tracker.init(name="declined", save_code=False) as run:
            run.log({"a": 1})
        sys.modules["IPython"], In = types.ModuleType("IPython"), ["", "lr = 1"]
        with tracker.init(name="cells"), tracker.init(name="beside", reinit="create_new"):
            In.append("api_key = 'hunter'")
    """)
    first, second, declined = setup(data, "r", 0), setup(data, "r"), setup(data, "declined")
    assert list(first.files) == ["train.py", "early.py", "extra/tool.py"]
    assert "may not be what ran" in first.files["early.py"].note
    assert list(first.uncommitted) == ["early.py", "train.py"]
    assert list(second.files) == ["train.py", "early.py"]
    assert (second.files["early.py"].text, second.files["early.py"].note) == ("a = 333\n", None)
    assert logs_of(data).count("+import importlib") == 4  # the diff, once for each launch
    assert logs_of(data).count("\\nimport importlib") == 3  # the text, once for each run
    assert (declined.files, declined.uncommitted) == ({}, None)
    for name in ("cells", "beside"):
        assert texts(setup(data, name))["notebook.py"] == "# %%\nlr = 1\n# %%\napi_key = '***'\n"


def test_files_over_the_limits_are_listed_and_the_script_is_kept(scripts, data, project):
    parts = {f"part{n}.py": f"{n}\n" + "#" * 1_000_000 for n in range(9)}
    project.write(parts | {"vast.py": "#" * 1_100_000})
    scripts.python("import vast, " + ", ".join(name[:-3] for name in parts), LOGS)
    left_out = {path: one.note for path, one in setup(data).files.items() if one.text is None}
    assert left_out == {"vast.py": files.TOO_LARGE, "part8.py": files.NO_ROOM}


def test_a_diff_that_git_is_slow_to_give_is_recorded_without_holding_the_job_up(cli, data, project):
    script = """
        import glob, os, time
        open("logged", "w").close()
        while not any('"diff"' in open(log).read() for log in glob.glob("data/runs/*/*.jsonl")):
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """
    project.commit({"train.py": ""}).write({"train.py": LOGS + textwrap.dedent(script)})
    slow = f'#!/bin/sh\nuntil [ -e logged ]; do sleep 0.05; done\nexec {shutil.which("git")} "$@"\n'
    project.write({"bin/git": slow})
    (project.path / "bin/git").chmod(0o755)
    path = f"{project.path}/bin:{cli.env['PATH']}"
    cli("run", "--", sys.executable, "train.py", env={"PATH": path}, code=137)
    assert list(setup(data).uncommitted) == ["train.py"]


def test_it_can_be_turned_off(cli, data, project):
    project.commit({"train.py": ""}).write({"train.py": LOGS})
    cli("run", "--", sys.executable, "train.py", env={"TRACKER_OFF": "code,environment"})
    recorded = setup(data)
    assert (recorded.files, recorded.uncommitted, recorded.packages) == ({}, None, [])
    assert recorded.launch["uncommitted"] == "some changes"
    assert Store(data).rows("FROM environment") == []


def test_a_job_that_dies_at_once_has_its_script_and_diff_and_no_invented_change(cli, data, project):
    project.commit({"train.py": "import part, other\n" + LOGS, "part.py": "", "other.py": ""})
    cli("run", "--name", "good", "--", sys.executable, "train.py")
    project.write({"part.py": "import os\nos.kill(os.getpid(), 9)\n"})
    cli("run", "--name", "bad", "--", sys.executable, "train.py", code=137)
    changes = Changes(setup(data, "good"), setup(data, "bad"))
    assert [(file.key, file.state) for file in changes.code.items] == [("train.py", "same")]
    assert [file.key for file in changes.uncommitted.differences] == ["part.py"]
    assert "recorded only some of its files" in changes.remarks()[0]


@pytest.mark.parametrize(
    ("variable", "script"),
    [
        ("A=1", "import tracker\ntracker.init(config=1 / 0, save_code=False)"),
        ("A=1", "import tracker\ntracker.init(**{'save' + '_code': False})\n1 / 0"),
        ("WANDB_DISABLE_CODE=true", LOGS + "1 / 0"),
        ("WANDB_SAVE_CODE=false", "1 / 0"),
        ("TRACKER_OFF=code", "1 / 0"),
    ],
)
def test_a_job_that_says_no_has_no_code_even_if_it_fails(cli, data, project, variable, script):
    project.commit({"train.py": ""}).write({"train.py": f"# private\n{script}"})
    cli("run", "--", "env", variable, sys.executable, "train.py", code=1)
    assert "private" not in logs_of(data)


def test_the_real_clients_no_is_honoured(cli, data, project, tmp_path):
    script = """
for name, options in (("no", {"save_code": False}), ("yes", {})):
    with wandb.init(name=name, mode="offline", settings=quiet, **options) as run:
        run.log({"a": 1})
"""
    project.commit({"train.py": ""}).write({"train.py": QUIET + script})
    with offline_environment(tmp_path) as offline:
        cli("run", "--", sys.executable, "train.py", env=offline)
    no, yes = setup(data, "no"), setup(data, "yes")
    assert (no.files, no.uncommitted) == ({}, None)
    assert list(yes.files) == list(yes.uncommitted) == ["train.py"]


def test_hydras_files_are_recorded(cli, data, project):
    script = """\
        import hydra, tracker
        main = hydra.main("conf", "config", version_base=None)(lambda _: tracker.log({"a": 1}))
        main()
    """
    own = {"conf/config.yaml": "defaults: [model: small]\n", "conf/model/big.yaml": "depth: 9\n"}
    project.commit(own | {"train.py": script, "conf/model/small.yaml": "depth: 1\n"})
    cli("run", "--", sys.executable, "train.py", "model=big")
    assert texts(setup(data)) == own | {"train.py": textwrap.dedent(script)}


def test_a_module_of_a_relative_path_outlives_the_working_folder(scripts, data):
    done = scripts.python("""
        import os, sys, types, tracker
        tracker.init()
        sys.modules["zipped"] = types.ModuleType("zipped")
        sys.modules["zipped"].__file__ = "a.zip/zipped.py"
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        tracker.log({"a": 1})
    """)
    assert "instrument failed" not in done.stderr
    assert list(setup(data).files) == ["train.py"]
