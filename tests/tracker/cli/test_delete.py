import re
import subprocess
import sys

import duckdb
import pytest

from tests.support.history import contents, log_of_every_kind, synced
from tests.support.mounts import Mounts
from tests.support.writing import WrittenRun
from tracker.logs.folder import DataFolder
from tracker.runners.probe.events import ConsoleEvent
from tracker.store import Store, segments
from tracker.store.files import StoreFiles


def test_it_removes_a_run_from_the_disk_and_every_view_and_no_other(
    cli, data, monkeypatch, snapshot
):
    monkeypatch.setattr(segments, "TABLE_LIMIT", 10)
    log_of_every_kind(WrittenRun(data, "kept").step(3)).end()
    store = synced(Store(data))
    expected = contents(store)
    gone = log_of_every_kind(WrittenRun(data, "gone", run_id="f00d").step(9, drifted=[1])).end()
    synced(store)
    assert list(data.path.rglob(f"run_id={gone.id}/*.parquet"))
    printed = cli.here("delete", "gone", gone.id, input="y\n").stdout
    assert re.sub(r"\d\.\d MB", "0.0 MB", printed) == snapshot
    assert contents(store) == expected
    assert list(data.path.rglob(f"*{gone.id}*")) == [data.path / "deleted" / gone.id]
    assert len(list((data.path / "runs").iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "answer", "cause"),
    [
        (["ended"], "n\n", "nothing was deleted"),
        (["ended"], "", "--yes"),
        (["ended", "live", "--yes"], "", "still going"),
        (["ended", "typo", "--yes"], "", "no run 'typo'"),
        ([], "", "Missing argument"),
    ],
)
def test_unless_all_is_in_order_it_deletes_nothing(cli, data, arguments, answer, cause):
    WrittenRun(data, "ended").end()
    WrittenRun(data, "live").step()
    assert cause in cli.here("delete", *arguments, input=answer, code=2).stderr
    assert len(data.runs()) == 2


def stored_as(data):
    with duckdb.connect(data.path / "tracker.duckdb", read_only=True) as database:
        return database.execute(
            "SELECT block_size, tags.storage_version FROM pragma_database_size() "
            "JOIN duckdb_databases USING (database_name)"
        ).fetchall()


def test_the_database_stays_small_and_opens_in_older_clients(cli, data):
    for name in ("kept", "gone"):
        WrittenRun(data, name).step().end()
    cli.here("delete", "gone", "--yes")
    assert stored_as(data) == [(16384, "v1.2.0+")]


def test_one_that_was_written_with_duckdbs_defaults_is_mended_by_the_next_sync(data):
    WrittenRun(data).step().end()
    state = StoreFiles(synced(Store(data)).data.path).state
    with duckdb.connect() as database:
        database.execute(
            f"ATTACH '{state}' AS old; ATTACH '{state}.new' AS new; COPY FROM DATABASE old TO new"
        )
    state.with_suffix(".duckdb.new").replace(state)
    WrittenRun(data).step().end()
    assert len(synced(Store(data)).runs()) == 2
    assert stored_as(data) == [(16384, "v1.2.0+")]


def holders(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return [path for path in files if text.encode() in path.read_bytes()]


def test_no_file_keeps_the_text_of_a_deleted_run(cli, data):
    text, store = "Zq7-private-Xw9", Store(data)
    runs = [WrittenRun(data, name) for name in ("kept", "gone")]
    for run, line in zip(runs, ("public", text), strict=True):
        run.ranks[0].write(ConsoleEvent(stream="stdout", lines=[line]))
        run.step().end()
    for name in ("a", "b"):  # each sync leaves a snapshot
        WrittenRun(data, name).end()
        store.sync()
    assert holders(data.path / "store" / "snapshots", text)
    cli.here("delete", "gone", "--yes")
    assert not holders(data.path, text)
    assert store.rows("SELECT line FROM console") == [{"line": "public"}]


def test_on_a_full_disk_runs_can_be_read_and_deleted(data, tmp_path):
    mounts, disk = Mounts(), tmp_path / "disk"
    try:
        mounts.small_disk(disk, "16m")
        there = DataFolder(mounts.seen(disk / "data"))

        def tracker(*arguments):
            command = mounts.inside(f"TRACKER_DIR={disk}/data", sys.executable, "-m", "tracker")
            done = subprocess.run([*command, *arguments], capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, "")
            return done.stdout

        WrittenRun(there, "old-run").step().end()
        tracker("runs")
        WrittenRun(there, "new-run", ranks=3).step(2).step(drifted=[1]).end()
        with pytest.raises(OSError), mounts.seen(disk / "checkpoint").open("wb", 0) as file:
            while file.write(bytes(4096)):
                pass
        assert "replica_desync" in tracker("findings", "new-run")
        tracker("delete", "old-run", "--yes")
        assert not holders(there.path, "old-run")
        tracker("prune", "--older-than", "0s", "--yes")
        assert not there.runs()
    finally:
        mounts.close()
