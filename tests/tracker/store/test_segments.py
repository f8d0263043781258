import os
import shutil

import pytest

from tests.support.history import contents, log_of_every_kind, synced
from tests.support.writing import WrittenRun
from tracker.logs.folder import DataFolder
from tracker.store import Store, history_rows, segments
from tracker.store.files import StoreFiles

STEPS = "SELECT run_id, count(*) FROM steps GROUP BY run_id ORDER BY run_id"


@pytest.fixture
def short_runs(data, monkeypatch):
    """Together they fill the table of steps, and none has enough for a file of its own."""
    monkeypatch.setattr(segments, "TABLE_LIMIT", 40)
    return [log_of_every_kind(WrittenRun(data, run_id=f"r{n}").step(3)).end() for n in range(8)]


def files_of_steps(data):
    return sorted((StoreFiles.serving(data).segments / "steps").rglob("*.parquet"))


def test_short_runs_share_a_file_and_a_long_one_has_its_own(data, store, short_runs):
    WrittenRun(data, run_id="long").step(20).end()
    assert synced(store).ask(STEPS).rows == [("long", 40), *((f"r{n}", 6) for n in range(8))]
    assert [path.parent.name for path in files_of_steps(data)] == ["run_id=long", "shared"]


def test_a_run_leaves_a_shared_file_when_it_is_deleted_or_derived_again(
    data, store, short_runs, tmp_path
):
    synced(store)
    [before] = files_of_steps(data)
    shutil.rmtree(short_runs[2].folder.path)
    os.unlink(short_runs[5].ranks[1].path)
    fresh = DataFolder(tmp_path / "fresh")
    shutil.copytree(data.path / "runs", fresh.path / "runs")
    assert contents(synced(store)) == contents(synced(Store(fresh)))
    [after] = files_of_steps(data)
    held = store.ask(f"SELECT DISTINCT run_id FROM '{after}' ORDER BY run_id").rows
    assert after != before and held == [(f"r{n}",) for n in (0, 1, 3, 4, 6, 7)]


def test_damage_in_a_shared_file_is_not_copied_into_its_replacement(data, store, short_runs):
    synced(store)
    [shared] = files_of_steps(data)
    altered = shared.with_name("altered")
    store.rows(
        f"COPY (SELECT * REPLACE (7.0 AS loss) FROM '{shared}') TO '{altered}' (FORMAT parquet)"
    )
    altered.replace(shared)
    shutil.rmtree(short_runs[0].folder.path)
    assert synced(store).rows("SELECT max(loss) AS loss FROM steps") == [{"loss": 1.0}]


def test_a_runs_version_changes_with_its_rows_and_with_no_others(data, store):
    ended, live = WrittenRun(data).step().end(), WrittenRun(data).step()

    def versions():
        return [synced(store).version(run_id) for run_id in (ended.id, live.id, None)]

    before = versions()
    assert versions() == before
    live.step()
    assert [now == then for now, then in zip(versions(), before, strict=True)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("limit", [0, 40, 10**6])
def test_a_history_ends_at_the_same_step_wherever_its_rows_lie(data, store, monkeypatch, limit):
    monkeypatch.setattr(segments, "TABLE_LIMIT", limit)
    runs = [WrittenRun(data, run_id=f"r{n}").step(3) for n in range(8)]
    log_of_every_kind(runs[0])
    synced(store)
    runs[1].step(2)
    ids = ["r0", "r1", "r2", *(f"it's none {n}" for n in range(200))]
    ends = history_rows.last_rows(synced(store), ids)
    found = {run_id: (end["step"], end["is_logged"]) for run_id, end in ends.items()}
    assert found == {"r0": (31, True), "r1": (5, False), "r2": (3, False)}
