import json
import os
import signal

import psutil
import pytest

from tests.support.supervised import Supervised, eventually, python_job
from tests.support.writing import WrittenRun
from tracker.runners.probe.events import Collective, Frame, HeartbeatEvent, StallEvent


def status(cli):
    return json.loads(cli.here("status", "latest", "--json").stdout)


def test_it_says_who_waits_for_whom_and_groups_the_ranks_that_agree(cli, data, monkeypatch):
    monkeypatch.setattr("tracker.analysis.rank_state.SILENT_S", 3600)
    monkeypatch.setattr("tracker.analysis.processes.SILENT_BEFORE_LOOKING_S", 3600)
    run = WrittenRun(data, ranks=3).step(3)
    frame = Frame(file="train.py", line=20, function="main", own=True, code="\x1b[2J")
    barrier = Collective(op="barrier", group="0", seq=1, step=4, site="train.py:10")
    waiting = StallEvent(step=4, progress=1, pending=[barrier], reached={"0": 1}, blocked=True)
    stalled = StallEvent(step=4, progress=1, stack=[frame])
    for log, stall in zip(run.ranks, [waiting, waiting, stalled], strict=True):
        log.write(stall)
        log.write(HeartbeatEvent(step=4, progress=1, idle=30, still=29, site="train.py:20"))
    ranks = status(cli)["ranks"]
    assert [(rank["state"], rank["waits_for"]) for rank in ranks] == [
        ("waiting", [2]),
        ("waiting", [2]),
        ("stalled", []),
    ]
    lines = [" ".join(line.split()) for line in cli.here("status", "latest").stdout.splitlines()]
    assert lines[2].startswith("0-1 ")
    assert lines[2].endswith("3 30 s waits in barrier at train.py:10 for rank 2")
    assert lines[-2:] == ["Stack of rank 2:", "train.py:20 in main: \\x1b[2J"]


def test_a_finished_run_shows_how_each_rank_ended(cli, data):
    WrittenRun(data).step(2).end()
    found = status(cli)
    assert found["status"] == "finished"
    assert {(rank["state"], rank["steps"]) for rank in found["ranks"]} == {("ended", 2)}


def test_an_unknown_run_is_a_usage_error(cli):
    assert "nothing" in cli.here("status", "nothing", code=2).stderr


@pytest.mark.parametrize("answer", ["frames", "refusal"])
def test_a_stopped_rank_is_told_from_a_silent_one_and_left_stopped(
    cli, data, tmp_path, monkeypatch, answer
):
    # py-spy needs a permission that a test cannot count on, so a script gives its answers.
    frames = [{"name": "spin", "short_filename": "libfast.so", "line": 0}]
    threads = json.dumps([{"thread_name": "MainThread", "frames": frames}])
    spy = tmp_path / "py-spy"
    reply = f"echo '{threads}'" if answer == "frames" else "echo Permission denied >&2; exit 1"
    spy.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n{reply}\n')
    spy.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("tracker.analysis.rank_state.SILENT_S", 0)
    job = python_job(tmp_path, "become_rank()\nannounce('rank')\nwait_for('go')")
    with Supervised(cli, data, "--", *job) as supervised:
        rank = supervised.announced("rank")
        rank.send_signal(signal.SIGSTOP)
        eventually(lambda: rank.status() == psutil.STATUS_STOPPED)
        text = cli.here("status", "latest").stdout
        assert rank.status() == psutil.STATUS_STOPPED
    assert "is stopped by a signal" in text and "--nonblocking" in (tmp_path / "asked").read_text()
    assert ("libfast.so in spin" if answer == "frames" else "failed: Permission denied") in text
