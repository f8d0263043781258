"""What a command on one run looks at, among runs that ended long ago."""

import os
import shutil

import pytest

import tracker
from tests.support.history import synced
from tests.support.writing import WrittenRun
from tracker.errors import UsageError
from tracker.launch.cluster.segments import Chunk, write_chunk
from tracker.logs.folder import DataFolder
from tracker.runners.probe.events import ProcessEvent, UpdateEvent
from tracker.runners.probe.log import Log
from tracker.store import Store, pending


@pytest.fixture
def runs(data, monkeypatch):
    """By name, oldest first. All have settled."""
    runs = {name: WrittenRun(data, name).step().end().folder for name in ("old", "mid", "new")}
    for run in runs.values():
        for path in (*run.path.iterdir(), run.path):
            os.utime(path, (1, 1))
    monkeypatch.setattr(pending, "_MANY_SETTLED", 1)
    synced(synced(Store(data)))
    return runs


@pytest.fixture
def looked_at(runs, monkeypatch):
    seen, change_times = set(), DataFolder.change_times
    monkeypatch.setattr(
        DataFolder, "change_times", lambda data, ids: seen.update(ids) or change_times(data, ids)
    )
    return seen


def rename_by_hand(run, name):
    """As if the edit's log had been copied in from another machine."""
    run.edit(UpdateEvent(name=name))
    run.mark.unlink()


@pytest.mark.parametrize("command", ["show", "findings", "status", "files", "tag"])
def test_a_command_on_one_run_looks_at_no_other(cli, runs, looked_at, command):
    for reference in ("new", "latest", runs["new"].id, runs["new"].id[:8]):
        cli.here(command, reference)
    assert looked_at == {runs["new"].id}


def test_nor_does_the_read_api(runs, looked_at):
    assert tracker.Api().run(runs["mid"].id).name == "mid"
    assert looked_at == {runs["mid"].id}


def test_it_sees_runs_that_came_or_went(data, runs, looked_at):
    new = WrittenRun(data, "old").step().end().folder
    assert Store(data).resolve("latest") == Store(data).resolve("old") == new
    shutil.rmtree(new.path)
    assert Store(data).resolve("latest") == runs["new"]
    assert runs["mid"].id not in looked_at


def edited(data, run, cli, elsewhere):
    run.edit(UpdateEvent(name="old"))


def resumed(data, run, cli, elsewhere):
    Log(data.new_run(run.id).path, ProcessEvent(role="editor")).write(UpdateEvent(name="old"))


def fetched(data, run, cli, elsewhere):
    [log] = [log for log in elsewhere.logs() if log.is_edit]
    write_chunk(Chunk(log.path.name, 0, log.path.read_bytes()), run)


def imported(data, run, cli, elsewhere):
    there = elsewhere.path.parents[1]
    type(cli)(DataFolder(there))("export", run.id, "--output", str(there / "b.zip"))
    cli.here("import", str(there / "b.zip"))


@pytest.mark.parametrize("rename", [edited, resumed, fetched, imported])
def test_it_sees_what_tracker_has_added_to_another_run(data, cli, runs, tmp_path, rename):
    elsewhere = DataFolder(tmp_path / "elsewhere").run(runs["mid"].id)
    shutil.copytree(runs["mid"].path, elsewhere.path)
    elsewhere.edit(UpdateEvent(name="old"))
    rename(data, runs["mid"], cli, elsewhere)
    assert Store(data).resolve("old") == runs["mid"]


def test_a_log_copied_in_by_hand_is_seen_once_its_run_is_named(data, runs):
    rename_by_hand(runs["mid"], "best")
    assert Store(data).resolve("best") == runs["mid"]
    rename_by_hand(runs["old"], "first")
    with pytest.raises(UsageError, match="no run 'old'"):
        Store(data).resolve("old")


def test_a_query_sees_it_in_any_run(runs):
    rename_by_hand(runs["mid"], "best")
    assert set(tracker.sql("FROM runs")["name"]) == {"old", "best", "new"}


def test_a_mark_outlasts_the_sync_that_came_before_its_log(data, runs):
    run, store = data.new_run(runs["mid"].id), Store(data)
    store.sync()
    assert data.marked_runs() == [run.id]
    os.utime(run.mark, (1, 1))
    store.sync()
    assert data.marked_runs() == []
