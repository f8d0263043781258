import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.history import contents, log_of_every_kind, synced
from tests.support.writing import WrittenRun
from tracker.errors import TrackerError
from tracker.logs import reader
from tracker.logs.compression import _compress
from tracker.logs.folder import DataFolder, RunFolder
from tracker.runners.probe.events import FORMAT, MetricsEvent, ProcessEvent, StepEvent, UpdateEvent
from tracker.runners.probe.log import Log, line_of
from tracker.store import Store, pending, segments, transaction
from tracker.store.files import StoreFiles


def steps(store):
    return store.ask("SELECT rank, list(step ORDER BY step) FROM steps GROUP BY 1 ORDER BY 1").rows


def random_run(data, chance):
    ranks = chance.randint(1, 4)
    run, drifted = WrittenRun(data, ranks=ranks), []
    for _ in range(chance.randint(3, 8)):
        if chance.random() < 0.2:
            drifted = [ranks - 1]
        run.step(chance.randint(1, 5), drifted)
        if chance.random() < 0.6:
            log_of_every_kind(run)
    return run.end()


@pytest.mark.parametrize("seed", range(4))
def test_any_split_of_syncs_gives_the_same_rows(data, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    run = random_run(data, chance)
    expected = contents(synced(Store(data)))

    monkeypatch.setattr(segments, "TABLE_LIMIT", chance.choice([0, 30, 10**6]))
    monkeypatch.setattr(transaction, "_BATCH_BYTES", chance.choice([4000, 10**7]))
    growing = DataFolder(tmp_path / "growing")
    folder, store = growing.new_run(run.id), Store(growing)
    sizes = {
        log: [*sorted(chance.randint(0, log.size) for _ in range(3)), log.size]
        for log in run.folder.logs()
    }
    for turn in range(4):
        for log, cuts in sizes.items():
            with (folder.path / log.path.name).open("ab") as file:
                file.write(log.path.read_bytes()[file.tell() : cuts[turn]])
        store = synced(chance.choice([store, Store(growing)]))
    assert contents(store) == expected


KILLED_SYNC = """
import os, signal
from tracker.logs.folder import DataFolder, RunFolder
from tracker.store import Store, files, loader, segments

def die(*args, real={moment}):
    real(*args)
    os.kill(os.getpid(), signal.SIGKILL)

{moment} = die
segments.TABLE_LIMIT = 0
Store(DataFolder.from_environment()).sync()
"""


@pytest.mark.parametrize(
    "moment",
    ["loader.Loader._insert", "segments.Segments._write", "files.fsync", "files.StoreFiles.commit"],
)
def test_a_killed_importer_loses_and_doubles_nothing(data, store, cli, moment):
    run = WrittenRun(data).step(2)
    synced(store)
    run.step(2)
    command = [sys.executable, "-c", KILLED_SYNC.format(moment=moment)]
    assert subprocess.run(command, env=cli.env).returncode == -signal.SIGKILL
    seen = [1, 2, 3, 4] if moment.endswith("commit") else [1, 2]
    assert steps(store) == [(0, seen), (1, seen)]

    assert steps(synced(store)) == [(0, [1, 2, 3, 4]), (1, [1, 2, 3, 4])]
    assert store.ask("SELECT count(*) FROM checksums").rows == [(2 * 5 * 3,)]
    files = StoreFiles.serving(data)
    listed = {
        files.segments / path for (path,) in store.ask("SELECT path FROM internal.segments").rows
    }
    assert set(files.segments.rglob("*.parquet")) == listed
    assert files.link.read_bytes() == files.state.read_bytes()


def test_after_every_rank_is_killed_each_step_is_stored_and_a_rebuild_changes_no_row(
    record, store, cli, tmp_path
):
    script = tmp_path / "train.py"
    script.write_text("""
import glob, os, signal, time, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(30):
    optimizer.zero_grad()
    loss = model(torch.rand(2, 4) + int(os.environ["RANK"])).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
open(f"trained-{os.getpid()}", "w").close()
while len(glob.glob("trained-*")) < 2:
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
""")
    recorded = record(script, ranks=2, until=lambda run: False)
    assert recorded.codes == [-signal.SIGKILL] * 2
    before = contents(synced(store))
    for rank, output in enumerate(recorded.outputs):
        printed = [float(line) for line in output.splitlines() if line[:1].isdigit()]
        stored = store.ask(f"SELECT loss FROM steps WHERE rank = {rank} ORDER BY step").rows
        assert len(printed) == 30 and [loss for (loss,) in stored] == printed
    assert len(before["checksums"]) == 2 * 31 * 2
    reductions = "SELECT DISTINCT rank FROM collectives WHERE op = 'all_reduce' ORDER BY rank"
    assert store.ask(reductions).rows == [(0,), (1,)]
    cli.here("rebuild")
    assert contents(store) == before


def test_a_sync_reads_only_what_is_new_and_writes_nothing_for_nothing(data, store, monkeypatch):
    WrittenRun(data).step(20).end()
    live = WrittenRun(data).step(20)
    synced(store)
    seen, read = [], reader.LogReader.read

    def spy(*args):
        events = read(*args)
        seen.extend(event.step for event in events if type(event) is StepEvent)
        return events

    monkeypatch.setattr(reader.LogReader, "read", spy)
    live.step().end()
    version = StoreFiles.serving(synced(store).data).version()
    assert StoreFiles.serving(synced(store).data).version() == version
    assert seen == [21, 21] * 2  # for the detectors, and for the rows


def test_replicas_share_their_checksums_across_syncs(data, store):
    run = WrittenRun(data, ranks=4).step(5, drifted=[3])
    behind = run.ranks.pop(0)
    run.step()
    synced(store)
    behind.write(StepEvent(**run.checksums(6)))
    synced(store)
    assert store.ask("SELECT count(*) FROM checksums").rows == [(4 * 7 * 3,)]
    assert store.ask("SELECT count(*) FROM internal.all_checksum_lists").rows == [(1 + 2 * 5 + 1,)]


def test_compressing_a_half_imported_log_changes_no_row(data, store):
    run = WrittenRun(data).step(2)
    synced(store)
    for log in run.step(1).end().folder.logs():
        _compress(log)
    assert all(log.is_compressed for log in run.folder.logs())
    assert steps(synced(store)) == [(0, [1, 2, 3]), (1, [1, 2, 3])]


def test_a_damaged_line_and_an_unknown_event_cost_no_other_row(data, store):
    run = WrittenRun(data, ranks=1).step(3)
    with open(run.ranks[0].path, "ab") as log:
        log.write(line_of({"type": "from_the_future", "time": 1.0, "answer": 42}))
        log.write(line_of({"type": "metrics", "time": 1.0, "values": {"word": "high"}}))
    run.ranks[0].write(MetricsEvent(step=1, values={"number": 2}))
    run.step().end()
    with open(run.ranks[0].path, "r+b") as log:
        log.seek(log.read().index(b'"step":2'))
        log.write(b'"step":7')
    assert steps(synced(store)) == [(0, [1, 3, 4])]
    assert store.ask("SELECT data->>'answer' FROM events WHERE type LIKE 'from%'").rows == [("42",)]
    assert store.ask("SELECT key, value FROM metrics").rows == [("number", 2)]


def test_rows_go_with_a_log_or_a_run_that_is_removed_by_hand(data, store, sealing):
    run = WrittenRun(data).step(2).end()
    synced(store)
    os.unlink(run.ranks[0].path)
    assert steps(synced(store)) == [(1, [1, 2])]
    shutil.rmtree(run.folder.path)
    assert not any(contents(synced(store)).values())
    assert not list(data.path.rglob("*.parquet"))


def test_a_run_with_a_newer_log_is_refused_by_name_and_the_others_show(data, store, cli):
    good, newer = WrittenRun(data).step().end(), data.new_run()
    Log(newer.path, ProcessEvent(role="supervisor", format=FORMAT + 1)).close()
    (data.path / "runs" / "notes.txt").write_text("not a run")
    assert [run.id for run in synced(store).runs()] == [good.id]
    with pytest.raises(TrackerError, match="Upgrade tracker"):
        store.assessment(newer.id)
    assert f"run {newer.id} cannot be read" in cli.here("runs").stderr
    assert "Upgrade tracker" in cli.here("tag", newer.id, "best", code=125).stderr
    assert "Upgrade tracker" in cli("run", "--id", newer.id, "--", "true", code=125).stderr
    assert len(newer.logs()) == 1


def test_a_settled_run_is_not_listed_until_it_gets_a_new_log(data, store, monkeypatch):
    monkeypatch.setattr(pending, "_SETTLES_AFTER_S", -60)
    monkeypatch.setattr(pending, "_MANY_SETTLED", 1)
    edited, _ = [WrittenRun(data).step().end().folder for _ in range(2)]
    os.utime(edited.path, (1, 1))  # so that the edit shows, however coarse the clock
    synced(synced(store))
    listed, logs = set(), RunFolder.logs
    monkeypatch.setattr(RunFolder, "logs", lambda folder: listed.add(folder.id) or logs(folder))
    synced(store)
    assert listed == set()
    edited.edit(UpdateEvent(name="best"))
    assert store.resolve("best") == edited and listed == {edited.id}


@pytest.mark.parametrize("command", [["runs"], ["sql", "FROM steps"], ["show", "latest"]])
def test_a_command_with_nothing_to_import_loads_no_large_library(data, store, cli, command):
    WrittenRun(data).step().end()
    synced(store)
    line = [sys.executable, "-X", "importtime", "-m", "tracker", *command]
    done = subprocess.run(line, env=cli.env, capture_output=True, text=True, check=True)
    loaded = set(done.stderr.split())
    assert "duckdb" in loaded
    assert not loaded & {"numpy", "pandas", "pyarrow", "sqlalchemy", "tracker.detectors"}
