"""Real supervisors around jobs that load no torch."""

import os
import signal
import subprocess
import venv
from unittest import mock

import pytest

from tests.support.nodes import Machine, only_run
from tests.support.supervised import eventually, python_job

STEPS = """
probe = become_rank(int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1)))
probe.emit(events.StepEvent(step=1, loss=1.0))
"""
PRE_EMPTED = f"""{STEPS}
def leave(*_):
    probe.emit(events.StepEvent(step=2, loss=0.5))
    wait_for("never")
signal.signal(signal.SIGTERM, leave)
announce("ready")
wait_for("never")
"""
POD = {"WORLD_SIZE": "2", "MASTER_ADDR": "head.invalid", "MASTER_PORT": "1"}

pytestmark = pytest.mark.usefixtures("own_spools")


def steps(run):
    return {member.rank: member.steps for member in run.members} if run else {}


def test_nodes_that_share_a_data_folder_are_one_run_that_can_be_watched_live(tmp_path, data, cli):
    job = python_job(tmp_path, f"{STEPS}wait_for('go')")
    with (
        Machine(tmp_path, "first", data.path, RANK="0", **POD) as first,
        Machine(tmp_path, "second", data.path, RANK="1", **POD) as second,
    ):
        first.start("--", *job)
        second.start("--", *job)
        eventually(lambda: steps(first.run()) == {0: 1, 1: 1})
        query = "SELECT status, count(*) FROM runs JOIN steps USING (run_id) GROUP BY ALL"
        assert cli.here("sql", "--format=csv", query).stdout.split()[1:] == ["running,2"]
        (tmp_path / "go").touch()
        assert (first.wait(), second.wait()) == (0, 0)
    assert not first.spools + second.spools
    cli.here("sync")
    assert (first.run().status, first.run().findings) == ("finished", ())


def test_a_pre_empted_node_ships_what_its_job_writes_before_the_end(tmp_path, data, cli):
    storage = tmp_path / "storage"
    with Machine(tmp_path, "node") as node:
        node.start("--storage", storage, "--", *python_job(tmp_path, PRE_EMPTED))
        eventually((tmp_path / "ready.pid").exists)
        node.process.send_signal(signal.SIGTERM)

        def is_shipped():
            cli.here("sync", "--storage", str(storage))
            return steps(only_run(data)) == {0: 2}

        eventually(is_shipped)
        assert node.process.poll() is None


def test_what_the_storage_missed_is_shipped_from_the_spool_later(tmp_path, data, cli):
    storage = tmp_path / "storage"
    job = python_job(
        tmp_path, f"announce('ready'); wait_for('go'){STEPS}announce('done'); wait_for('never')"
    )
    with Machine(tmp_path, "node") as node:
        node.start("--storage", storage, "--id", "big", "--", *job)
        eventually((tmp_path / "ready.pid").exists)
        node.process.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        eventually((tmp_path / "done.pid").exists)
    assert "Shipped the rest of big." in node.cli("sync", "--storage", storage).stdout
    cli.here("sync", "--storage", str(storage), "big")
    assert steps(only_run(data)) == {0: 1} and not node.spools


def test_a_plain_run_loads_and_leaves_nothing_of_all_this(tmp_path):
    with Machine(tmp_path, "node", PYTHONPROFILEIMPORTTIME="1") as node:
        assert node.start("true").wait() == 0
    loaded = {
        line.split()[-1] for line in node.output.splitlines() if "tracker.launch.cluster." in line
    }
    assert loaded == {"tracker.launch.cluster.launchers"}
    assert not [*node.data.path.glob("launches"), *node.data.path.glob("runs/*/p*/")]


@pytest.fixture
def hooked(tmp_path, cli):
    """Runs the Python of a bare environment that has the hook."""
    venv.create(tmp_path / "image", symlinks=True)
    python = str(tmp_path / "image/bin/python")
    cli.here("hook", "--python", python)

    def run(*arguments, **variables):
        environment = cli.env | {"PYTHONPATH": ""} | variables
        command = [python, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300
        )

    return run


def test_with_the_hook_a_variable_switches_recording_on(tmp_path, hooked, data):
    python_job(tmp_path, f"{STEPS}print(sys.argv[1:]); sys.exit(3)")
    done = hooked("-u", "job.py", "two words", TRACKER_RECORD="--name 'in a pod'")
    assert (done.returncode, done.stdout) == (3, "['two words']\n"), done.stderr
    run = only_run(data)
    assert (run.description.name, run.status, steps(run)) == ("in a pod", "failed", {0: 1})


@pytest.mark.parametrize(
    ("value", "said"),
    [("", ""), ("0", ""), ("1", ""), ("--nmae x", "TRACKER_RECORD cannot be read")],
)
def test_a_script_that_does_not_train_runs_once_and_leaves_no_run(
    tmp_path, hooked, data, value, said
):
    python_job(tmp_path, "print('ran')")
    done = hooked("job.py", TRACKER_RECORD=value)
    assert (done.returncode, done.stdout, list(data.runs())) == (0, "ran\n", [])
    assert said in done.stderr and len(done.stderr.splitlines()) == bool(said)


@pytest.mark.parametrize("name", ["pip", "default_worker.py"])
def test_tools_and_rays_workers_get_no_supervisor(tmp_path, hooked, name):
    python_job(tmp_path, "print(os.getppid())", name)
    assert hooked(name, TRACKER_RECORD="1").stdout == f"{os.getpid()}\n"


def test_the_hook_can_be_removed(tmp_path, hooked, cli):
    cli.here("hook", "--python", str(tmp_path / "image/bin/python"), "--remove")
    assert not list(tmp_path.glob("image/**/_tracker*"))


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        *((["run", "--id", one, "true"], 2) for one in ("../x", "a b", "latest", "")),
        (["run", "--storage", "gs://me:word@bucket", "true"], 2),
        (["run", "--storage", "s3://", "true"], 2),
        (["run", "--storage", "s3://bucket", "true"], 2),
        (["run", "--storage", __file__, "true"], 125),
        (["sync", "nothing"], 2),
        (["hook", "--python", "/no/python"], 2),
        (["hook", "--python", "true"], 2),
    ],
)
def test_bad_input_gets_one_sentence_and_starts_nothing(
    cli, data, monkeypatch, arguments, code, snapshot
):
    monkeypatch.setattr("fsspec.url_to_fs", mock.Mock(side_effect=ImportError))  # no s3 extra
    [line] = cli.here(*arguments, code=code).stderr.splitlines()
    assert (
        line.replace(__file__, "FILE").replace(str(data.path), "DATA") == snapshot
        and "word" not in line
    )
    assert not list(data.runs())
