import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.supervised import events, python_job
from tracker.runners.process.injection import recording_environment

IS_LOADED = "import sys; print('_tracker_probe.startup' in sys.modules)"


def python(source, environment):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_runs_that_start_together_share_one_whole_copy(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        made = pool.map(lambda _: recording_environment(tmp_path, tmp_path, {}), range(4))
    (copy,) = {environment["PYTHONPATH"] for environment in made}
    assert list((tmp_path / "probe").iterdir()) == [Path(copy)]
    assert Path(copy, "_tracker_probe", "checksums", "kernel", "tensors.h").is_file()


def test_the_probe_loads_without_importing_torch_or_writing(tmp_path):
    (tmp_path / "run").mkdir()
    environment = recording_environment(tmp_path, tmp_path / "run", os.environ)
    done = python(f"{IS_LOADED}; print('torch' in sys.modules)", environment)
    assert (done.stdout.split(), done.stderr) == (["True", "False"], "")
    assert list((tmp_path / "run").iterdir()) == []


def test_a_job_that_writes_no_bytecode_finds_the_probe_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    environment = recording_environment(tmp_path, tmp_path, os.environ) | {"PYTHONVERBOSE": "1"}
    start = f"# code object from {environment['PYTHONPATH'].split(os.pathsep)[0]}"
    lines = python("pass", environment).stderr.replace("'", "").splitlines()
    assert {Path(line).suffix for line in lines if line.startswith(start)} == {".pyc"}


def test_an_existing_sitecustomize_runs_once_and_keeps_its_name(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs'); OWNER = 'user'")
    environment = recording_environment(tmp_path, tmp_path, {"PYTHONPATH": str(tmp_path)})
    done = python(f"{IS_LOADED}; import sitecustomize; print(sitecustomize.OWNER)", environment)
    assert done.stdout.split() == ["theirs", "True", "user"]


def test_a_damaged_copy_costs_one_line_and_the_job_goes_on(tmp_path):
    environment = recording_environment(tmp_path, tmp_path, {})
    Path(environment["PYTHONPATH"], "_tracker_probe", "core.py").write_text("(")
    done = python("print('trained')", environment)
    assert done.stdout == "trained\n"
    assert done.stderr.startswith("tracker: ") and done.stderr.count("\n") == 1


def test_a_data_folder_may_have_a_colon_in_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    environment = recording_environment(tmp_path / "12:30", tmp_path, {})
    assert python(IS_LOADED, environment).stdout == "True\n"


def test_a_nested_run_records_its_job_and_the_outer_one_does_not(cli, data, tmp_path):
    inner = [sys.executable, "-m", "tracker", "run", *python_job(tmp_path, "become_rank()")]
    cli("run", "--name", "outer", "--", *inner)
    ranks = [sum(log.name.startswith("rank") for log in run.logs()) for run in data.runs()]
    assert sorted(ranks) == [0, 1]
    assert sorted(event.name for event in events(data, "run")) == ["job", "outer"]
