"""Commands beside a long live run do not read its logs, whoever follows it."""

import os
import time

import pytest

from tests.support.writing import WrittenRun
from tracker.launch import background
from tracker.launch.follower import Follower
from tracker.launch.status import current_status
from tracker.logs.reader import LogReader
from tracker.monitor import Assessor, Monitor, published
from tracker.render.status import status_json
from tracker.runners.probe import events
from tracker.runners.probe.variables import DETAIL_WANTED
from tracker.store import Store


@pytest.fixture(autouse=True)
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(published, "LARGE", 0)
    monkeypatch.setattr(published, "FOLLOWED", 0)
    monkeypatch.setattr(published, "_FRESH_S", 600)  # however slow the machine is


@pytest.fixture
def started(monkeypatch):
    """The followers that were asked for."""
    calls = []
    monkeypatch.setattr(published, "start_detached", lambda *call, keep: calls.append(call))
    return calls


def status_unread(folder, monkeypatch):
    with monkeypatch.context() as unreadable:
        unreadable.delattr(LogReader, "read")
        return current_status(folder)


def stall(run):
    """Rank 0 waits in an all-reduce that rank 1, which sleeps, never calls."""
    step = run.steps + 1
    call = events.Collective(step=step, group="0", seq=9, op="all_reduce", site="train.py:7")
    stack = [events.Frame(file="train\udcff.py", line=5, function="main", own=True)]
    for rank, log in enumerate(run.ranks):
        log.write(events.GroupEvent(name="0", ranks=[0, 1]))
        stalled = events.StallEvent(step=step, progress=1, reached={"0": 9 - rank}, stack=stack)
        stalled.pending, stalled.blocked = [call] * (rank == 0), rank == 0
        log.write(stalled)
        for _ in range(2):
            log.write(events.HeartbeatEvent(step=step, progress=1, idle=500, still=500, cpu=0))


def test_status_shows_a_hang_at_once_and_as_the_logs_would(data, monkeypatch):
    monkeypatch.setattr(published, "_EVERY_S", 600)
    monkeypatch.setattr("tracker.analysis.rank_state.SILENT_S", 600)
    run = WrittenRun(data).step(3)
    monitor = Monitor(run.folder, run.supervisor)
    monitor.poll()
    before = status_unread(run.folder, monkeypatch)
    assert [(one.state, one.steps) for one in before.ranks] == [("training", 3)] * 2

    stall(run.step(2))
    monitor.poll()
    during = status_unread(run.folder, monkeypatch)
    assert during.run.status == "hung"
    assert [(one.state, one.steps, one.waits_for) for one in during.ranks] == [
        ("waiting", 5, [1]),
        ("stalled", 5, []),
    ]
    os.unlink(run.folder.path / published.FILE)
    assert current_status(run.folder).ranks == during.ranks


def test_status_does_not_go_by_what_a_dead_supervisor_published(data):
    run = WrittenRun(data).step(3)
    Monitor(run.folder, run.supervisor).poll()
    os.utime(run.folder.path / published.FILE, (time.time() - 601,) * 2)
    assert [one.steps for one in current_status(run.step().folder).ranks] == [4, 4]


def test_status_of_an_ended_run_reads_no_log_twice(data, monkeypatch):
    run = WrittenRun(data).step(3).end()
    first = current_status(run.folder)
    assert status_json(status_unread(run.folder, monkeypatch)) == status_json(first)
    assert [one.doing for one in first.ranks] == ["exited with code 0"] * 2


def test_a_follower_publishes_asks_for_detail_and_fills_the_store(data, monkeypatch):
    monkeypatch.setattr(background, "_FIRST_SYNC_S", 0)
    run = WrittenRun(data, ranks=3).step(3).step(drifted=[1])
    follower = Follower(run.folder)
    follower.poll()
    assert [one.kind for one in status_unread(run.folder, monkeypatch).run.findings] == [
        "replica_desync"
    ]
    assert (run.folder.path / DETAIL_WANTED).exists()
    while not (data.path / "tracker.duckdb").exists():
        time.sleep(0.05)
    run.step(drifted=[1]).end()
    follower.poll()
    follower.close()
    assert Store(data).rows("SELECT status, steps FROM runs") == [
        {"status": "finished", "steps": 5}
    ]


def test_a_follower_is_left_only_for_a_live_run_that_no_one_publishes(data, started):
    run = WrittenRun(data).step(3)
    supervisor = Monitor(run.folder, run.supervisor)
    supervisor.poll()
    os.unlink(run.folder.path / published.FILE)  # as if it were suspended
    Assessor().assess(run.folder)
    Assessor().assess(WrittenRun(data).step().end().folder)
    assert not started
    del supervisor
    Assessor().assess(run.folder)
    assert started == [("tracker.launch.follower", run.folder.path)]


def test_the_follower_that_a_command_leaves_is_the_only_one_and_ends_with_the_run(
    data, monkeypatch
):
    def is_followed():
        with monkeypatch.context() as patch:
            calls = []
            patch.setattr(published, "start_detached", lambda *call, keep: calls.append(call))
            published.leave_follower(run.folder)
        return not calls

    run = WrittenRun(data, ranks=3).step(3).step(drifted=[1])
    try:
        Assessor().assess(run.folder)
        assert is_followed()
        while not (run.folder.path / DETAIL_WANTED).exists():
            assert is_followed()
            time.sleep(0.1)
    finally:
        run.end()
    while is_followed():
        time.sleep(0.1)
