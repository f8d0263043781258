"""What `tracker run` does about findings: it tells, posts, runs, signals, stops and fails."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest

from tests.support.command_line import torchrun
from tests.support.supervised import Supervised, eventually, python_job
from tests.support.writing import WrittenRun
from tracker.launch import actions
from tracker.launch.console import Console
from tracker.launch.options import Options, Rule
from tracker.monitor import Monitor
from tracker.render.terminal import summary_text
from tracker.runners.probe.events import StepEvent

# Logs one step whose weights are not finite, with no need of torch.
POISONED = """
    probe = become_rank()
    row = events.ParameterRow(model="Net", name="w", shape=[2], dtype="float32")
    probe.emit(events.ParametersEvent(rows=[row]))
    probe.emit(events.BaselineEvent(step=0))
    signal.signal(signal.SIGUSR1, lambda *_: open("go", "w").close())
    announce("rank")
    probe.emit(events.StepEvent(step=1, loss=float("nan"), non_finite=[0]))
    wait_for("go")
"""
# At tp2 × pp2, the second stage overflows in step 3 and skips the all-reduce in clipping.
OVERFLOW_HANG = [
    *("-m", "tracker.runners.reference", "--strategy", "tp-pp", "--precision", "fp16"),
    *("--clip", "1", "--steps", "6", "--fault", "local-overflow", "--at", "3"),
]
WAITS_FOR_EVER = """
    import torch.distributed as dist

    dist.init_process_group("gloo")
    announce(f"rank{dist.get_rank()}")
    wait_for("go")
    dist.barrier() if dist.get_rank() else time.sleep(3600)
"""


@pytest.fixture
def hook():
    """It is busy at first."""
    posts, refused = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            (posts if refused else refused).append(post)
            self.send_response(200 if posts else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", posts
        server.shutdown()


def test_a_finding_is_shown_and_posted_once_while_the_job_runs(cli, data, tmp_path, hook):
    url, posts = hook
    options = ["--name", "<!channel>", "--webhook", url, "--fail-on", "error"]
    job = python_job(tmp_path, POISONED)
    with Supervised(cli, data, *options, "--", *job, env={"no_proxy": "*"}) as run:
        eventually(lambda: posts and "ERROR non_finite at step 1" in run.output)
        run.release()
        assert run.wait() == 123
    (post,) = posts
    assert "&lt;!channel&gt;" in post["text"]
    assert post["finding"]["kind"] == "non_finite"
    assert summary_text(Monitor(*data.runs()).poll()) in run.output


def test_a_rule_stops_the_job(cli, data, tmp_path):
    job = python_job(tmp_path, POISONED)
    cli("run", "--on-finding", "non_finite=stop", "--", *job, code=123)
    assert [run["status"] for run in cli.json("runs")] == ["killed"]


def test_rules_signal_the_job_and_run_a_command(cli, data, tmp_path):
    rules = ["error=signal:USR1", "non_finite=run:cat > finding.json", "hang=stop"]
    options = [part for rule in rules for part in ("--on-finding", rule)]
    cli("run", *options, "--", *python_job(tmp_path, POISONED))
    assert json.loads((tmp_path / "finding.json").read_text())["parameters"] == ["w"]


def test_a_silenced_finding_fails_nothing(cli, data, tmp_path):
    job = python_job(tmp_path, POISONED)
    (tmp_path / "go").touch()
    cli("run", "--fail-on", "warning", "--silence", "non_finite:w", "--", *job)
    assert cli.json("findings", "latest") == []


def test_the_overflow_hang_is_told_cause_first_and_killed(cli):
    result = cli("run", "--on-hang", "kill", "--", *torchrun(4, *OVERFLOW_HANG), code=124)
    first = result.stderr.partition("tracker: ERROR ")[2].partition("Advice:")[0]
    assert first.startswith("overflow_disagreement at step 3")
    findings = cli.json("findings", "latest")
    assert (
        findings[0]["ranks"] == [2, 3] and findings[0]["evidence"]["awaited"]["op"] == "all_reduce"
    )
    site = findings[0]["evidence"]["awaited"]["site"]
    assert "reference" in site
    assert site in first
    assert [found["caused_by"] for found in findings if found["kind"] == "hang"] != [None]
    assert [run["status"] for run in cli.json("runs")] == ["hung"]


def test_a_job_that_hangs_after_its_supervisor_died_is_shown_as_hung(cli, data, tmp_path):
    _, script = python_job(tmp_path, WAITS_FOR_EVER)
    with Supervised(cli, data, "--hang-timeout", "3", "--", *torchrun(2, script)) as run:
        run.announced("rank0"), run.announced("rank1")
        run.process.kill()
        run.release()

        def is_named():
            hangs = [f for f in cli.json("findings", "latest") if f["kind"] == "hang"]
            return [(f["ranks"], f["resolved"]) for f in hangs][-1:] == [([0], False)]

        eventually(is_named)
        assert [row["status"] for row in cli.json("runs")] == ["hung"]


def test_a_job_that_never_trains_is_recorded_and_says_so(cli):
    assert "No step was seen." in cli("run", "--", sys.executable, "-c", "").stderr
    assert cli.json("findings", "latest") == []
    assert cli.json("layout", "latest")["parameters"] == []


@pytest.mark.parametrize("ranks_answer", [True, False])
def test_a_drift_at_a_thinned_step_is_shown_at_once_and_stops_the_job_once_it_is_named(
    data, monkeypatch, ranks_answer
):
    monkeypatch.setattr(actions, "_DETAIL_WAIT_S", 3600)
    run, job, shown = WrittenRun(data, ranks=3).step(4), mock.Mock(), []
    options = Options(on_finding=(Rule.parse("replica_desync=stop"),))
    acting, console = actions.Actions(job, options, 0, print), Console(write=shown.append)
    monitor = Monitor(run.folder)

    def react():
        acting.act_on(assessment := monitor.poll())
        console.show_news(assessment)

    run.steps += 1
    for rank, log in enumerate(run.ranks):
        log.write(StepEvent(step=5, digest=run.checksums(5, drifted=rank == 2)["digest"]))
    react()
    assert (len(shown), job.kill.called) == (1, False)
    if ranks_answer:
        run.step(drifted=[2])
    else:
        monkeypatch.setattr(actions, "_DETAIL_WAIT_S", 0)
    react()
    job.kill.assert_called_once_with("finding")
    assert ["head.weight" in text for text in shown] == [False, True][: 1 + ranks_answer]
