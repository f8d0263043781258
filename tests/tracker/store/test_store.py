import ctypes
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import duckdb
import pytest

import tracker
from tests.support.fuzzing import rounds
from tests.support.history import contents, log_of_every_kind, synced
from tests.support.scripts import TRAINING
from tests.support.supervised import Supervised, python_job
from tests.support.writing import WrittenRun
from tracker.errors import UsageError
from tracker.logs.folder import DataFolder
from tracker.runners.probe.events import FORMAT, ProcessEvent, UpdateEvent
from tracker.runners.probe.log import Log
from tracker.store import Store
from tracker.store.files import StoreFiles

COUNT = "SELECT count(*) FROM steps"

HOLDER = f"""
import duckdb, sys
connection = duckdb.connect(sys.argv[1])
connection.execute("CREATE TABLE mine AS SELECT 1")
while sys.stdin.readline():
    print(connection.execute("{COUNT}").fetchall()[0][0], flush=True)
"""

# Both wait for the test between turns.
TRAINS = f"""{TRAINING}
for turn in range(3):
    train_step(), train_step()
    announce(f"trained-{{turn}}")
    wait_for(f"go-{{turn}}")
"""
LOGS = """
import tracker
tracker.init()
for turn in range(3):
    tracker.log({"turn": turn})
    announce(f"logged-{turn}")
    wait_for(f"go-{turn}")
"""


def hold(path):
    """A user's own process, with the file open for writing: the strictest lock there is."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", HOLDER, path], text=True, **pipes)


def steps_seen_by(holder):
    print(file=holder.stdin, flush=True)
    return int(holder.stdout.readline())


def test_a_growing_run_is_read_while_another_records_and_a_user_holds_the_store(data, store, cli):
    WrittenRun(data, "earlier").step(5).end()
    trains, logs = python_job(cli.cwd, TRAINS, "trains.py"), python_job(cli.cwd, LOGS, "logs.py")
    query = """SELECT
        (SELECT count(*) FROM steps JOIN runs USING (run_id) WHERE name = 'trains') AS steps,
        (SELECT count(*) FROM metrics) AS values"""
    with hold(StoreFiles.serving(synced(store).data).link) as holder:
        assert steps_seen_by(holder) == 10
        with (
            Supervised(cli, data, "--name", "trains", "--", *trains) as first,
            Supervised(cli, data, "--name", "logs", "--", *logs) as second,
        ):
            for turn in range(3):
                first.announced(f"trained-{turn}")
                second.announced(f"logged-{turn}")
                assert cli.sql(query) == [{"steps": 2 * (turn + 1), "values": turn + 1}]
                first.release(f"go-{turn}")
            assert (first.wait(), second.wait()) == (0, 0)
            assert "updating the store" not in first.output
        assert steps_seen_by(holder) == 10
    assert [run.status for run in synced(store).runs()] == ["finished"] * 3


def test_a_user_who_locks_the_wrong_file_stops_no_one(data, store):
    run = WrittenRun(data).step()
    synced(Store(data))
    gc.collect()  # closes that store
    with hold(StoreFiles.serving(data).state) as holder:
        assert steps_seen_by(holder) == 2
        run.step()
        assert synced(store).ask(COUNT).rows == [(4,)]


def test_threads_and_stores_that_sync_at_once_each_see_all_that_was_written(data, store, sealing):
    runs = [WrittenRun(data, ranks=1) for _ in range(3)]

    def record_and_read(run, store):
        query = f"{COUNT} WHERE run_id = '{run.id}'"
        return [synced(store).ask(query).rows[0][0] for _ in range(3) if run.step()]

    with ThreadPoolExecutor() as pool:
        seen = list(pool.map(record_and_read, runs, [store, store, Store(data)]))
    assert seen == [[1, 2, 3]] * 3


def overwrite(path, start):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * (path.stat().st_size - start))


def damage_later(link):
    """Later than the link was made, however coarse the file system's clock."""
    overwrite(link, 0)
    os.utime(link, (link.lstat().st_mtime + 2,) * 2)


def a_segment(files):
    return next((files.segments / "steps").rglob("*.parquet"))


MISHAPS = {
    "folder deleted": lambda files: shutil.rmtree(files.folder),
    "link deleted": lambda files: files.link.unlink(),
    "link overwritten": lambda files: damage_later(files.link),
    "state emptied": lambda files: files.state.write_bytes(b""),
    "header overwritten": lambda files: overwrite(files.state, 0),
    "blocks overwritten": lambda files: overwrite(files.state, files.state.stat().st_size // 2),
    "segments deleted": lambda files: shutil.rmtree(files.segments),
    "segment overwritten": lambda files: overwrite(a_segment(files), 20),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_deleted_or_corrupt_store_is_made_again_unasked(data, sealing, mishap):
    WrittenRun(data).step(3).end().folder.edit(
        UpdateEvent(name="best", add_tags=["a"], notes="keep")
    )
    expected, files = contents(synced(Store(data))), StoreFiles.serving(data)
    MISHAPS[mishap](files)
    assert contents(synced(Store(data))) == expected
    with duckdb.connect(files.link, read_only=True) as connection:
        assert connection.execute(COUNT).fetchall() == [(6,)]
        described = connection.execute("SELECT name, tags, notes FROM runs").fetchall()
    assert described == [("best", ["a"], "keep")]


@rounds(2, 60)
def test_a_changed_bit_anywhere_in_the_store_changes_no_answer(data, sealing, rounds):
    def answers():
        store = synced(Store(data))
        return [store.ask(f"FROM {view} ORDER BY ALL").rows for view in ("steps", "checksums")]

    WrittenRun(data, run_id="a").step(100).end()
    expected, files = answers(), StoreFiles.serving(data)
    for seed in range(rounds):
        gc.collect()  # closes the store
        path = files.state if seed % 2 else a_segment(files)
        content = bytearray(path.read_bytes())
        content[int(Random(seed).random() * len(content)) // (1 if seed else 8)] ^= 0x40
        path.write_bytes(content)
        assert answers() == expected, seed


@pytest.mark.parametrize("name", ["lr=7,seed=1/step=3", "it's [1] *%20 é{a,b}", "why?/a\\b"])
def test_a_data_folder_can_be_moved_to_any_path(data, tmp_path, sealing, name):
    run = log_of_every_kind(WrittenRun(data).step(2)).end()
    expected = contents(synced(Store(data)))
    moved = DataFolder(tmp_path / name / "data")
    shutil.move(data.path, moved.path)
    store = Store(moved)
    assert contents(store) == expected
    shutil.copytree(moved.run(run.id).path, moved.run("copy").path)
    assert synced(store).ask("SELECT count(*), max(lr) FROM steps").rows == [(8, 0.1)]


@pytest.fixture
def bound_by_permissions(tmp_path):
    """Options for a child process that file modes bind, as they do not bind root."""
    options = {}
    if os.geteuid() == 0 and sys.platform == "linux":
        prctl, drop, overriding_modes = ctypes.CDLL(None).prctl, 24, 1
        options["preexec_fn"] = lambda: prctl(drop, overriding_modes, 0, 0, 0)
    (tmp_path / "closed").mkdir(0o555)
    if subprocess.run(["test", "-w", tmp_path / "closed"], **options).returncode == 0:
        pytest.skip("file modes do not bind this user")
    return options


def test_a_colleague_who_can_only_read_the_folder_sees_a_run_grow(
    data, store, cli, bound_by_permissions
):
    run = WrittenRun(data, "shared").step(2)
    synced(store)
    subprocess.run(["chmod", "-R", "a-w", data.path], check=True)
    try:
        before = sorted(data.path.rglob("*"))
        for expected in (6, 8):
            run.step()
            done = cli("sql", "--format", "csv", COUNT, **bound_by_permissions)
            assert (done.stdout.split()[-1], done.stderr) == (str(expected), "")
        run.end()
        for change in (["tag", "shared", "best"], ["delete", "shared", "--yes"]):
            error = cli(*change, code=125, **bound_by_permissions).stderr
            assert "Permission denied" in error and error.count("\n") == 1
        assert sorted(data.path.rglob("*")) == before
    finally:
        subprocess.run(["chmod", "-R", "u+w", data.path], check=True)


def test_a_store_that_cannot_be_written_gets_one_sentence(data, cli):
    WrittenRun(data).step().end()
    (data.path / "store").touch()
    error = cli.here("runs", code=125).stderr
    assert f"cannot update the store in {data.path}" in error and error.count("\n") == 1


def test_tracker_sql_gives_a_fresh_data_frame_and_binds_parameters(data):
    run = WrittenRun(data, "it's").step()
    query = "SELECT step, loss FROM steps JOIN runs USING (run_id) WHERE name = ? AND rank = 0"
    assert tracker.sql(query, ["it's"]).to_dict("list") == {"step": [1], "loss": [1.0]}
    run.step()
    assert sorted(tracker.sql(query, ["it's"]).loss) == [0.5, 1.0]
    for bad, cause in [("SELECT lose FROM steps", "lose"), ("DROP VIEW steps", "read-only")]:
        with pytest.raises(UsageError, match=cause):
            tracker.sql(bad)
    Log(data.new_run("newer").path, ProcessEvent(role="supervisor", format=FORMAT + 1)).close()
    with pytest.warns(UserWarning, match="run newer cannot be read"):
        assert len(tracker.sql("FROM runs")) == 1
