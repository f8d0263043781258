"""Findings, alerts and a run's end reach people. Every service is a server on this machine."""

import email
import email.policy
import gc
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import requests
from aiosmtpd.controller import Controller

from tests.support.command_line import ROOT
from tests.support.nodes import Machine
from tests.support.supervised import Supervised, eventually, python_job
from tracker.errors import TrackerError
from tracker.launch import destinations
from tracker.launch.destinations import Message, destination
from tracker.launch.notifications import TOPICS, Notifier, Outbox

SLACK = "https://hooks.slack.com/services/T0000AAAA/B0000BBBB/cccccccccccccccccccccccc"
DISCORD = "https://discord.com/api/webhooks/123456789012345678/" + "d" * 64
TEAMS = (
    "https://prod-1.westus.logic.azure.com:443/workflows/abc123/triggers/manual/paths/invoke"
    "?api-version=2016-06-01&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig=eeeeeeeeeeee"
)
HOSTILE = "<!channel> @everyone <@123> <at>boss</at> [click](http://x.example) *bold*"
NO_PROXY = {"no_proxy": "*"}


class Server(ThreadingHTTPServer):
    """Refuses with each of `statuses`, and then takes every post."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.statuses, self.posts = f"http://127.0.0.1:{self.server_port}/hook", [], []
        self.headers = {}

    def texts(self):
        return [post["text"] for post in self.posts]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.posts += [post] * (status == 200)
        self.send_response(status)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def services(server, monkeypatch):
    """Whatever this process sends, to any host, goes to the server."""
    send = requests.Session.send

    def redirected(session, request, **options):
        request.url = server.url + urlsplit(request.url).path
        return send(session, request, **options | {"proxies": {}})

    monkeypatch.setattr(requests.Session, "send", redirected)
    monkeypatch.setattr(destinations, "_RETRY_PAUSE_S", 0.01)
    return server


def shown(url, post):
    if url == SLACK:
        return post["attachments"][0]["text"]
    if url == DISCORD:
        return post["embeds"][0]["description"]
    (block,) = post["attachments"][0]["content"]["body"]
    return block["text"]


@pytest.mark.parametrize(
    ("url", "longest"), [(SLACK, 40_000), (DISCORD, 2000), (TEAMS, 28_000)], ids="SDT"
)
def test_a_chat_takes_a_long_message_after_it_was_busy(services, url, longest):
    services.statuses = [429, 503]
    destination(url)[1](Message("Run first", "word " * 20_000, "error"))
    (post,) = services.posts
    assert shown(url, post).startswith("Run first\nword word")
    assert len(shown(url, post)) <= longest
    assert "github" not in json.dumps(post)


@pytest.mark.parametrize("url", [SLACK, DISCORD, TEAMS], ids="SDT")
def test_a_name_calls_no_one_and_makes_no_link(services, url):
    destination(url)[1](Message(HOSTILE, HOSTILE, "warning"))
    (post,) = services.posts
    text = shown(url, post)
    assert text.count("boss") == 2
    assert not re.search(r"(?<!\\)<[!@]|@everyone|<at>", text)
    assert post["mrkdwn"] is False if url == SLACK else not re.search(r"(?<!\\)[\[*]", text)
    assert "content" not in post
    assert "entities" not in json.dumps(post)


@pytest.mark.parametrize("url", [SLACK, DISCORD, TEAMS, "https://own.example/s3cret"], ids="SDTW")
def test_a_refusal_is_named_without_the_address(services, url):
    services.statuses = [404]
    with pytest.raises(TrackerError, match="404") as raised:
        destination(url, retries=0)[1](Message("title", "text", "info"))
    assert not re.search("cccc|dddd|eeee|s3cret", str(raised.value))


@pytest.fixture
def direct(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return server


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_a_post_that_a_redirect_drops_does_not_count_as_sent(direct, scheme):
    direct.statuses, direct.headers = [301], {"Location": "/elsewhere"}
    with pytest.raises(TrackerError, match="301"):
        destination(direct.url.replace("http", scheme), retries=0)[1](Message("a", "b", "info"))


def test_a_webhook_is_tried_again_if_it_is_down_or_asks_for_a_short_pause(direct, monkeypatch):
    connect, refusals = socket.socket.connect, [ConnectionRefusedError()]

    def after_a_refusal(own, address):
        if refusals:
            raise refusals.pop()
        connect(own, address)

    monkeypatch.setattr(socket.socket, "connect", after_a_refusal)
    direct.statuses, direct.headers = [429], {"Retry-After": "0.0"}
    destination(direct.url)[1](Message("title", "text", "info"))
    assert (direct.texts(), refusals) == (["title\ntext"], [])


def test_apprise_sends_from_no_thread_that_an_exit_would_wait_for(direct, monkeypatch):
    connect, threads = socket.socket.connect, []

    def noting_the_thread(own, address):
        threads.append(threading.current_thread())
        connect(own, address)

    monkeypatch.setattr(socket.socket, "connect", noting_the_thread)
    destination(direct.url.replace("http", "json"))[1](Message("title", "text", "info"))
    assert threads == [threading.current_thread()]


def test_a_refusal_leaves_nothing_that_hangs_another_thread(direct):
    direct.statuses = [404]
    with pytest.raises(TrackerError) as raised:
        destination(direct.url.replace("http", "json"), retries=0)[1](Message("a", "b", "info"))
    cycle = [raised.value]
    cycle.append(cycle)
    del raised, cycle
    collector = threading.Thread(target=gc.collect, daemon=True)
    collector.start()
    collector.join(60)
    assert not collector.is_alive()


def test_every_lost_message_is_counted_and_no_password_is_shown(direct):
    said = []
    outbox = Outbox(direct.url.replace("//", "//me:s3cret€@"), TOPICS, said.append)
    for _ in range(3):
        outbox.waiting.put(Message("title", "text", "info"))
    Notifier([outbox], 0, said.append).finish()
    assert said[1:] == ["sending to the webhook failed for 3 messages."]
    assert "s3cret" not in said[0]


def test_the_test_message_goes_to_every_address(cli, direct):
    direct.statuses = [404]
    done = cli("notify", direct.url, direct.url, code=125)
    assert "the webhook (URL 1) failed: the server answered 404" in done.stderr
    assert (done.stdout, len(direct.posts)) == ("Sent to the webhook (URL 2).\n", 1)


def test_mail_has_a_subject_and_keeps_text_as_text(cli):
    mails = []

    class Mailbox:
        async def handle_DATA(self, server, session, envelope):
            mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    controller = Controller(Mailbox(), hostname="127.0.0.1", port=port)
    controller.start()
    try:
        url = f"mailto://127.0.0.1:{port}?from=job@example.org&to=me@example.org"
        destination(url)[1](Message("Run ü\nBcc: x@example.org", "<b>loss</b> @here", "error"))
        assert cli("notify", url).stdout == "Sent to E-Mail.\n"
    finally:
        controller.stop()
    mail = mails[0]
    assert (mail["Subject"], mail["To"]) == ("Run ü Bcc: x@example.org", "me@example.org")
    assert mail["Bcc"] is None
    assert mail.get_body().get_content_type() == "text/plain"
    assert mail.get_body().get_content().strip() == "<b>loss</b> @here"
    assert mails[1]["Subject"] == "A test from tracker"


def test_thresholds_findings_and_a_failure_are_sent_once_and_in_order(cli, data, tmp_path, server):
    job = """
        probe = become_rank()
        row = events.ParameterRow(model="Net", name="w", shape=[2], dtype="float32")
        probe.emit(events.ParametersEvent(rows=[row]))
        probe.emit(events.BaselineEvent(step=0))
        for step, value in enumerate([0.5, 2.5, 3.25, 4.0], 1):
            probe.emit(events.StepEvent(step=step, loss=1.0))
            probe.emit(events.MetricsEvent(step=10 * step, values={"eval/loss": value}))
        announce("rank")
        wait_for("go")
        probe.emit(events.StepEvent(step=5, loss=float("nan"), non_finite=[0]))
        sys.exit(3)
    """
    server.statuses = [429]
    options = ["--name", "ft", "--alert", "eval/loss > 2.5", "--alert", "typo<1"]
    environment = {"TRACKER_NOTIFY": server.url + "/s3cret", **NO_PROXY}
    with Supervised(cli, data, *options, "--", *python_job(tmp_path, job), env=environment) as run:
        eventually(lambda: server.posts)
        run.release()
        assert run.wait() == 3
    alert, *findings, end = server.posts
    head = f"Run ft ({alert['run_id']})"
    assert alert["text"] == (
        f"{head}: WARNING alert at step 30: eval/loss &gt; 2.5\n  eval/loss was 3.25 on rank 0."
    )
    assert [post["finding"]["kind"] for post in findings].count("non_finite") == 1
    assert end["end"] == {"status": "failed", "exit_code": 3, "steps": 5}
    assert end["text"].startswith(f"{head} failed: 5 steps")
    assert "non_finite: The loss was NaN" in end["text"]
    assert "Not checked: the alert typo < 1: no metric of that name was logged." in run.output
    assert run.output.count("WARNING alert at step 30") == 1
    assert cli.sql("SELECT step, source, title FROM alerts") == [
        {"step": 30, "source": "threshold", "title": "eval/loss > 2.5"}
    ]
    assert not any(b"s3cret" in f.read_bytes() for f in data.path.rglob("*") if f.is_file())


def test_no_address_is_stored_or_sent_wherever_the_job_repeats_it(cli, data, tmp_path, server):
    (tmp_path / "job.sh").write_text(
        f"# tracker run --notify {server.url}/s3cret-a\n{shlex.quote(sys.executable)} job.py\n"
    )
    (tmp_path / "job.py").write_text(
        "import os, tracker\n"
        "urls = os.environ['TRACKER_NOTIFY']\n"
        "tracker.init(config={'to': urls})\n"
        "print(urls)\n"
        "raise OSError(urls.split()[1])\n"
    )
    urls = {"TRACKER_NOTIFY": f"{server.url}/s3cret-b {server.url}/s3cret-c"}
    cli("run", "--", "bash", "job.sh", code=1, env=urls | NO_PROXY)
    stored = b"".join(path.read_bytes() for path in data.path.glob("runs/*/*.jsonl"))
    assert b"--notify ***" in stored and b"s3cret" not in stored
    assert "raised OSError" in str(server.posts) and "s3cret" not in str(server.posts)


def test_only_the_chosen_ends_are_sent(cli, server):
    for command, code in (("true", 0), ("false", 1)):
        options = ["--notify", server.url, "--notify-on", "failure", "--webhook", server.url + "2"]
        cli("run", *options, "--", command, code=code, env=NO_PROXY)
    assert [post["end"]["status"] for post in server.posts if "end" in post] == ["failed"]


ALERTING = """
import tracker as wandb

wandb.init(id="kept", resume="allow")
for step in range(3):
    wandb.log({"accuracy": 0.1})
    wandb.alert("Low accuracy", "with hf_" + "a1" * 15, level=wandb.AlertLevel.WARN)
"""


@pytest.mark.parametrize("is_supervised", [True, False])
def test_a_script_alerts_once_in_each_launch(cli, data, tmp_path, server, is_supervised):
    (tmp_path / "job.py").write_text(ALERTING)
    environment = {"TRACKER_NOTIFY": server.url, "TRACKER_DIR": str(data.path), **NO_PROXY}
    command = [sys.executable, str(tmp_path / "job.py")]
    for launch in range(2):
        (tmp_path / "job.py").write_text(ALERTING.replace("Low", f"Low {launch}"))
        if is_supervised:
            cli("run", "--id", "kept", "--", *command, env=environment)
        else:
            subprocess.run(command, env=os.environ | environment, check=True)
    assert ["end" in post for post in server.posts] == [False, True, False, True]
    alerts = [alert for post in server.posts for alert in post.get("alerts", ())]
    assert [(one["title"], one["text"], one["severity"]) for one in alerts] == [
        (f"Low {launch} accuracy", "with ***", "warning") for launch in range(2)
    ]
    assert [one["title"] for one in cli.json("show", "kept")["alerts"]] == [
        one["title"] for one in alerts
    ]


def test_a_flood_of_alerts_is_gathered(cli, tmp_path, server):
    job = """
        probe = become_rank()
        for step in range(100):
            probe.emit(events.AlertEvent(title=f"step {step}", severity="error" * (step == 99)))
    """
    cli("run", "--notify", server.url, "--", *python_job(tmp_path, job), env=NO_PROXY)
    titles = [alert["title"] for post in server.posts for alert in post.get("alerts", ())]
    assert titles == [f"step {step}" for step in range(100)]
    assert len(server.posts) < 20
    assert "ERROR alert: step 99" in server.texts()[-2]


@pytest.mark.parametrize(
    ("option", "value", "said"),
    [
        ("--alert", "loss=3", "one of < <= > >="),
        ("--alert", "loss>nan", "a number"),
        ("--notify-on", "sunset", "choose from findings, alerts, failure, success"),
        ("--notify", "slak://s3cret", "an address to notify must be"),
    ],
)
def test_a_wrong_option_starts_no_job(cli, data, option, value, said):
    error = cli("run", option, value, "--", "true", code=2).stderr
    assert said in error
    assert "s3cret" not in error
    assert not data.runs()


def test_the_manual_s_example_prints_what_it_shows(cli, scripts):
    page = (ROOT / "docs" / "alerts.md").read_text()
    scripts.python(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    command, shown = re.search(r"```console\n\$ tracker (.*?)\n(.*?)```", page, re.DOTALL).groups()
    assert cli.here(*shlex.split(command)).stdout == shown


@pytest.mark.parametrize("shares_folder", [True, False])
@pytest.mark.parametrize("last", [0, 1])
def test_one_of_two_nodes_tells_of_the_end(tmp_path, server, shares_folder, last):
    job = python_job(tmp_path, """
        rank = int(os.environ["NODE_RANK"])
        become_rank(rank, 2)
        announce(f"rank{rank}")
        wait_for(f"rank{1 - rank}.pid")
        sys.exit(3 if rank == int(sys.argv[1]) and not time.sleep(1.5) else 0)
    """)  # fmt: skip
    options = ["--id", "both", "--notify", server.url, "--notify-on", "failure,success"]
    options += [] if shares_folder else ["--storage", tmp_path / "storage"]
    data = tmp_path / "data" if shares_folder else None
    with Machine(tmp_path, "a", data) as first, Machine(tmp_path, "b", data) as second:
        for rank, node in enumerate((first, second)):
            node.start(*options, "--", *job, last, NODE_RANK=str(rank), **NO_PROXY)
        assert sorted([first.wait(), second.wait()]) == [0, 3]
    assert [post["end"]["status"] for post in server.posts] == ["failed"]


def test_a_script_that_is_killed_is_told_of(data, tmp_path, server):
    script = "import os, tracker; tracker.init(); tracker.log({'a': 1}); os.kill(os.getpid(), 9)"
    environment = {"TRACKER_NOTIFY": server.url, "TRACKER_DIR": str(data.path), **NO_PROXY}
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=False)
    assert eventually(lambda: server.posts)[0]["end"]["status"] == "lost"
