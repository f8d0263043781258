"""One snapshot of each thing that the commands print. Other tests assert on `--json`."""

import re
import socket
from dataclasses import replace

import click
import pytest

from tests.support.writing import WrittenRun
from tracker.analysis.assessment import Coverage, Member
from tracker.analysis.findings import Finding, Severity
from tracker.render import terminal
from tracker.store import Store

FINDING = Finding("hang", Severity.ERROR, "What happened.", "What to do.", step=3, ranks=(0, 1))


@pytest.fixture
def run(data, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node")
    config = {"optimizer": {"lr": 0.01, "betas": [0.9, 0.99]}}
    written = WrittenRun(data, "vit", run_id="abc", config=config, tags=["a"], command=["a b", "c"])
    written.step(3).start(2, resumed_at=3).step(2).end()
    store = Store(data)
    return store.assessment(store.resolve("abc").id)


@pytest.mark.parametrize("command", ["runs", "show vit", "findings vit", "layout vit", "tag vit b"])
def test_a_command_prints(cli, run, snapshot, command):
    text = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?", "TIME", cli.here(*command.split()).stdout)
    assert re.sub(r"(took +).*", r"\1DURATION", text) == snapshot


def test_a_finding_has_its_step_attempt_cause_and_hosts(snapshot):
    members = [Member("log", 1, rank, f"node{rank}", 1, "cuda:0", 3, None) for rank in (0, 1)]
    findings = [
        replace(FINDING, resolved=True, evidence={"details": ["A detail."]}),
        replace(FINDING, attempt=1, job_step=13, caused_by="12345678"),
        replace(FINDING, step=None, superseded=True, resolved=True),
    ]
    texts = [click.unstyle(terminal.finding_text(finding, members)) for finding in findings]
    assert "\n".join(texts) == snapshot


def test_a_summary_says_what_was_checked(run, snapshot):
    earlier = replace(FINDING, superseded=True)
    runs = [
        replace(run, findings=(FINDING, earlier), final_losses={"Critic": 1.0, "Maker": 2.0}),
        replace(run, coverage=Coverage(2, 2, 0, 3, 0, ["the shards."])),
        replace(run, updates=0),
        replace(run, updates=0, members=()),
        replace(run, updates=0, steps=0, final_loss=None),
    ]
    assert "\n\n".join(map(terminal.summary_text, runs)) == snapshot


def test_replicas_that_were_compared_at_no_step_do_not_count_as_checked(run, snapshot):
    under_local_sgd = Coverage(2, 2, steps_compared=0, parameters=6, parameters_compared=6)
    [line] = terminal.coverage_lines(replace(run, coverage=under_local_sgd))
    assert line == snapshot
