"""`tracker.init` with no `tracker run` around it."""

import os
import subprocess
import sys

import pytest

from tests.support.mounts import Mounts, stalled
from tests.support.scripts import Logged
from tests.support.supervised import LIMIT_S, PRELUDE, eventually
from tracker.logs.folder import DataFolder
from tracker.monitor import Monitor


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("sys.exit(3)", 3),
        ("raise SystemExit(3)", 3),
        ("exit(3)", 3),
        ("raise SystemExit('no data')", 1),
        ("class Stop(SystemExit): pass\nraise Stop(4)", 4),
        ("try: raise SystemExit(3)\nexcept SystemExit as stop: stop.code += 2; raise", 5),
        ("try: sys.exit(3)\nexcept SystemExit as stop: assert stop.code == 3", 0),
        ("import threading; threading.Thread(target=sys.exit, args=[3]).start()", 0),
        ("raise SystemExit", 0),
    ],
)
def test_the_run_ends_with_the_code_of_its_process(scripts, ending, code):
    scripts.python("import sys, tracker; tracker.init(); tracker.log({'a': 1})", ending, code=code)
    run = Monitor(scripts.run.folder).poll()
    assert (run.status, run.exit_code) == ("failed" if code else "finished", code)


def test_findings_are_shown_as_they_come_and_at_the_end_of_each_run(scripts):
    done = scripts.python(
        """
        import contextlib, io, os, time, torch, tracker

        def train(name):
            tracker.init(name=name)
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(10):
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()

        with contextlib.redirect_stderr(io.StringIO()) as cell:  # as in a notebook
            train("live")
            deadline = time.monotonic() + 300
            while "ERROR stale_gradients" not in cell.getvalue():
                assert time.monotonic() < deadline
                time.sleep(0.05)
            tracker.finish()
        assert "finished: 10 steps" in cell.getvalue(), cell.getvalue()
        with contextlib.suppress(ChildProcessError):
            os.wait()  # would wait for ever for a child of tracker's
        train("unfinished")
        """
    )
    assert done.stderr.count("Advice:") == 1 and "ERROR stale_gradients" in done.stderr
    assert done.stderr.count("Run unfinished") == 1 and "Run live" not in done.stderr
    assert not any("stale" in line for run in scripts.runs for line in run.console("stderr"))


def test_a_network_folder_that_stalls_holds_up_nothing_and_loses_nothing(scripts, cli, data):
    script = scripts.write(
        PRELUDE,
        """
        import tracker
        run = tracker.init(name="first")
        open(run.dir + "/model", "w").close()
        announce("ready")
        wait_for("stalled")
        for name in ("second", None):
            for step in range(100):
                tracker.log({f"key{step % 50}": step})
            tracker.finish()
            name and tracker.init(name=name)
        """,
    )
    server_side, spools = DataFolder(cli.cwd / "server"), cli.cwd / "spools"
    spools.mkdir()
    mounts = Mounts()
    try:
        server = mounts.network_folder(data.path, server_side.path)
        command = mounts.inside(sys.executable, script, cwd=cli.cwd)
        environment = cli.env | {"TMPDIR": str(spools)}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as job:
            eventually(lambda: (cli.cwd / "ready.pid").exists() or job.poll() is not None)
            with stalled(server):
                (cli.cwd / "stalled").touch()
                told = job.communicate(timeout=LIMIT_S)[1]
        assert job.returncode == 0 and "does not answer" in told, told
        eventually(lambda: not os.listdir(spools))
    finally:
        mounts.close()
    runs = {Monitor(folder).poll().description.name: folder for folder in server_side.runs()}
    assert {name: len(Logged(one).metrics) for name, one in runs.items()} == {
        "first": 100,
        "second": 100,
    }
    assert {Monitor(folder).poll().status for folder in runs.values()} == {"finished"}
    assert (runs["first"].path / "files/model").exists()
