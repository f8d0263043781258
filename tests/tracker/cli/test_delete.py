import pytest

from tests.support.history import contents, log_of_every_kind, synced
from tests.support.writing import WrittenRun
from tracker.store import Store, segments


def test_it_removes_a_run_from_the_disk_and_every_view_and_no_other(cli, data, monkeypatch):
    monkeypatch.setattr(segments, "TABLE_LIMIT", 10)
    log_of_every_kind(WrittenRun(data, "kept").step(3)).end()
    store = synced(Store(data))
    expected = contents(store)
    gone = log_of_every_kind(WrittenRun(data, "gone").step(9, drifted=[1])).end()
    synced(store)
    assert list(data.path.rglob(f"run_id={gone.id}/*.parquet"))
    assert "Deleted 1 run" in cli.here("delete", "gone", gone.id, input="y\n").stdout
    assert contents(store) == expected
    assert not list(data.path.rglob(f"*{gone.id}*"))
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
