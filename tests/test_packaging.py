"""tracker works when it is installed, far from its checkout, and beside a job that lacks it."""

import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, chromium, serving
from tests.support.command_line import ROOT, torchrun
from tests.support.supervised import events, python_job

FOLDERS = ("tracker", "runners", "dashboard", "migrations")
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
TORCH_ALONE = [
    *("torch", "torchgen", "functorch", "filelock", "fsspec", "jinja2", "markupsafe"),
    *("mpmath", "networkx", "sympy", "typing_extensions"),
]


def outside_the_checkout():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd, **variables):
    environment = outside_the_checkout()
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def empty_environment(path):
    """Its Python and its site-packages."""
    venv.create(path, symlinks=True)
    return path / "bin" / "python", next(path.glob("lib/python*/site-packages"))


@pytest.fixture(scope="module")
def tracked():
    if not (ROOT / ".git").exists():
        pytest.skip("the list of the project's files comes from git")
    names = call("git", "-c", "safe.directory=*", "ls-files", cwd=ROOT).splitlines()
    return [name for name in names if os.path.lexists(ROOT / name)]


@pytest.fixture
def source(tracked, tmp_path):
    """A copy of the checkout's files, as a repository of its own."""
    copy = tmp_path / "source"
    for name in tracked:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init"], ["add", "--force", "."], ["commit", "-m", "all"]):
        call(*git, *arguments, cwd=copy)
    return copy


def build_wheel(source, **variables):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, ".", cwd=source, **variables)
    return next(source.glob("*.whl"))


def test_without_a_compiler_the_wheel_has_every_file_in_one_package(source, tracked):
    with zipfile.ZipFile(build_wheel(source, CC="false")) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {
        "tracker/" + name.removeprefix("tracker/")
        for name in tracked
        if name.split("/")[0] in FOLDERS and not (ROOT / name).is_symlink()
    }


def install(source, tmp_path, origin="wheel"):
    """Its Python, its site-packages, and a folder to work in."""
    python, packages = empty_environment(tmp_path / "environment")
    # The dependencies are borrowed. A folder named in a .pth file has its own ones left unread,
    # so an editable install of the checkout stays out of sight.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = build_wheel(source) if origin == "wheel" else f"git+{source.as_uri()}"
    work = tmp_path / "work"
    work.mkdir()
    call(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=work)
    shutil.rmtree(source)
    return python, packages, work


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.heavy)])
def test_installed_elsewhere_it_runs_the_demo_and_serves_the_dashboard(source, tmp_path, origin):
    python, packages, work = install(source, tmp_path, origin)
    assert call(python, "-c", "import tracker; print(tracker.__file__)", cwd=work).startswith(
        str(packages)
    )
    tracker, variables = python.with_name("tracker"), {"TRACKER_DIR": str(work / "data")}
    call(tracker, "demo", cwd=work, **variables)
    command = [tracker, "dashboard", "--port", "0"]
    with (
        serving(command, cwd=work, env=outside_the_checkout() | variables) as address,
        chromium() as browser,
        Tab(browser, address) as tab,
    ):
        expect(tab.open("run", run="latest").get_by_text("replica_desync").first).to_be_visible()


def test_the_installed_plugin_gates_a_refactor_from_ddp_to_fsdp2(source, tmp_path):
    """With the test that docs/ci.md shows. Each of its calls has a data folder of its own."""
    python, _, work = install(source, tmp_path)
    shown = re.search(r"```python\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL)[1]
    launcher = shlex.join(map(str, torchrun(2)))
    (work / "test_it.py").write_text(
        shown.replace("torchrun --standalone --nproc-per-node 2", launcher)
    )
    script = Path(shutil.copy(ROOT / "tests/tracker/compare/scripts/layers.py", work / "train.py"))
    run = functools.partial(call, python, "-m", "pytest", cwd=work, GLOO_SOCKET_IFNAME="lo")
    run("--tracker-update", "-k", "ddp")
    assert "1 passed" in run("-k", "fsdp")
    script.write_text(script.read_text().replace("if options.summed", "if size > 1"))
    with pytest.raises(AssertionError, match=r"DIVERGED(?s:.*)2 times"):
        run("-k", "fsdp")


def test_a_job_with_torch_alone_and_a_tracker_py_of_its_own_is_recorded(cli, data, tmp_path):
    python, packages = empty_environment(tmp_path / "job-environment")
    for name in TORCH_ALONE:
        origin = Path(importlib.util.find_spec(name).origin)
        origin = origin.parent if origin.name == "__init__.py" else origin
        (packages / origin.name).symlink_to(origin)
    project = tmp_path / "project"
    project.mkdir()
    (project / "tracker.py").write_text("STEPS = 3")
    python_job(
        project,
        """
        import importlib.util, torch, tracker

        assert not any(map(importlib.util.find_spec, ["numpy", "psutil"]))
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(tracker.STEPS):
            optimizer.zero_grad()
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
        """,
    )
    cli.cwd = ROOT  # where `python -m tracker` needs no PYTHONPATH, which the job would inherit
    cli("run", python, project / "job.py", env={"PYTHONPATH": ""})
    assert [event.step for event in events(data, "step") if event.digests] == [1, 2, 3]
    assert events(data, "instrument_failed") == []
