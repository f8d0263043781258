"""Secrets are not stored, and nothing that is stored can command a terminal."""

import re
import shlex
import subprocess
import sys

from click.testing import CliRunner

from tests.support.history import log_of_every_kind
from tests.support.scripts import Logged
from tests.support.writing import NAMES, WrittenRun
from tracker.analysis.findings import Finding, Severity
from tracker.cli import cli as commands
from tracker.runners.probe.events import (
    ConsoleEvent,
    ExceptionEvent,
    FindingEvent,
    Frame,
    MeshAxis,
    MetricsEvent,
    ParameterRow,
    ParametersEvent,
    StallEvent,
    UpdateEvent,
    WarningEvent,
)

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b2J\r\u202e"
STYLE = re.compile(r"\x1b\[\d+m")  # tracker's own colours
SCRIPT = """
import os, sys, tracker
config = {"hub": {"token": "secret-in-config"}, "data": "s3://id:secret/in-url@bucket/a"}
tracker.init(config=config)
tracker.log({"loss": 1.0})
print(sys.argv, config, os.environ["HF_TOKEN"])
"""


def test_no_file_of_the_data_folder_holds_a_secret_even_one_that_the_script_prints(cli, data):
    (cli.cwd / "train.py").write_text(SCRIPT)
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    for words in (
        ["init"],
        ["commit", "--allow-empty", "-m", "Start"],
        ["remote", "add", "origin", "https://me:secret-in-remote@example.com/a.git"],
    ):
        subprocess.run(["git", *identity, *words], cwd=cli.cwd, check=True, capture_output=True)
    job = [
        sys.executable,
        "train.py",
        "--hub-token",
        "secret-in-flag",
        "db.password=secret-in-pair",
    ]
    done = cli("run", "--", *job, env={"HF_TOKEN": "secret-in-environment"})
    assert len(re.findall("secret.in-", done.stdout)) == 5  # the job's own output is untouched
    stored = b"".join(path.read_bytes() for path in data.path.rglob("*") if path.is_file())
    assert not re.findall(rb"secret.in-\w+", stored)
    assert b"https://***@example.com/a.git" in stored and b"'--hub-token', '***'" in stored


UNANNOUNCED = """
import sys, time, tracker
word = "Made" + "Up"  # the script is stored too
issued, url = "hf_" + word * 6, "postgres://me:" + word * 2 + "@db/x"
run = tracker.init(name=f"n {issued}", notes=url, tags=[issued], group=url)
run.log({"said": f"use {issued}", "api_key": "MadeUpKey", "loss": 1})
run.log({"image": tracker.Image([[0, 1]], caption=url), "long": "x " * 49_990 + issued})
run.summary["where"] = {"db": url}
print(f"hub_token: {issued}", f"db: {url}", "x " * 2040 + issued, sep="\\n")
print("azure_key = 'MadeUpValue12345'", file=sys.stderr)
for line in ("-----BEGIN PRIVATE KEY-----", word * 10, word + "==", "-----END PRIVATE KEY-----"):
    print(line)
print("d_token: 192")
raise ValueError(f"{url} refused {issued}")
"""


def test_no_way_into_a_log_lets_a_secret_through(cli, data):
    (cli.cwd / "train.py").write_text(UNANNOUNCED)
    cli("run", "--id", "job", "--", sys.executable, "train.py", code=1)
    data.run("job").edit(UpdateEvent(notes="https://me:MadeUp@example.com"))
    cli.here("report", "job", "-o", str(data.path / "report.html"))
    for path in data.path.rglob("*"):
        if path.is_file() and path.suffix != ".py":
            assert b"MadeUp" not in path.read_bytes(), path
    run = Logged(data.run("job"))
    lines = [line for event in run.events(ConsoleEvent) for line in event.lines]
    assert {"hub_token: ***", "db: postgres://***@db/x", "d_token: 192"} <= {*lines}
    assert run.events(ExceptionEvent)[0].message == "postgres://***@db/x refused ***"
    assert run.description.summary["said"] == "use ***"


def write_escapes(data, run_id):
    text = f"text{ESCAPES}"
    described = dict.fromkeys(("project", "group", "notes"), text)
    described |= {key: [text] for key in ("tags", "command")}
    described |= {key: {text: text} for key in ("config", "summary", "provenance")}
    run = WrittenRun(data, text, 3, [name + text for name in NAMES], run_id, **described)
    log_of_every_kind(run.step(2).step(drifted=[1]))
    frame = Frame(file=text, line=1, function=text, code=text)
    for log in run.ranks:
        log.write(MetricsEvent(step=1, values={text: 1}))
        log.write(ConsoleEvent(stream="stdout", lines=[text]))
        log.write(WarningEvent(message=text))
        log.write(StallEvent(step=4, progress=9, stack=[frame], pending=[]))
    run.ranks[2].write(ExceptionEvent(step=4, error=text, message=text, site=text, traceback=text))
    hang = Finding("hang", Severity.ERROR, text, text, 4, evidence={"details": [text]})
    run.supervisor.write(FindingEvent(finding=hang.to_json()))
    run.end(code=1)


def test_no_command_passes_on_a_recorded_escape(cli, data, monkeypatch):
    monkeypatch.chdir(cli.cwd)
    for run_id in ("one", "two"):
        write_escapes(data, run_id)
    readers = ("show one", "findings one", "status one", "layout one", "compare one two", "runs")
    for line in [
        *(f"{reader} {form}" for reader in readers for form in ("", "--json")),
        *(f"sql --format {form} 'FROM runs'" for form in ("table", "json")),
        *("sql 'FROM console'", "sql 'SELECT name::INT FROM runs'", "tag one a"),
        "prune --older-than 0s --include-tagged --include-files --dry-run",
        *("export one -o one.zip", "delete one --yes", "import one.zip"),
    ]:
        words = shlex.split(line)
        shown = CliRunner().invoke(commands, words, color=True, catch_exceptions=False).output
        assert not set(STYLE.sub("", shown)) & set("\x1b\x07\x9b\r\u202e"), line
        assert "title" in shown or words[0] in ("export", "status"), (line, shown)


def test_a_folder_name_or_a_mesh_axis_cannot_command_the_terminal(cli, data):
    run = WrittenRun(data, run_id=f"id{ESCAPES}")
    axis = MeshAxis(name=f"axis{ESCAPES}", ranks=0, placement="shard:0")
    rows = [ParameterRow(model="m", name=n, shape=[4], dtype="f", mesh=[axis]) for n in NAMES]
    for log in run.ranks:
        log.write(ParametersEvent(rows=rows, groups=[[0, 1]]))
    run.step(2).end()
    for command in ("show", "findings", "layout", "status"):
        shown = cli.here(command, "latest").output
        assert "title" in shown and not set(shown) & set("\x1b\x07\x9b\r\u202e"), command
