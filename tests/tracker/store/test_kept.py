"""The answers that pages keep in memory."""

import shutil

import pytest

from tests.support.history import synced
from tests.support.writing import WrittenRun
from tracker.store import Store, kept
from tracker.store.buckets import curves
from tracker.store.series import Quantity, Scope, Source


def losses(store, run):
    found = curves(synced(store), Scope(run.id), Quantity(Source.STEPS, "loss"))
    return [loss for curve in found for loss in curve.buckets["mean"]]


@pytest.fixture
def queries(monkeypatch):
    asked, frame = [], Store.frame
    monkeypatch.setattr(Store, "frame", lambda *given: asked.append(given) or frame(*given))
    return asked


def test_a_curve_is_read_again_only_once_its_own_run_has_changed(data, store, queries):
    run, other = WrittenRun(data).step(loss=1.0), WrittenRun(data, "other").step()
    assert losses(store, run) == [1]
    other.step()
    assert (losses(store, run), len(queries)) == ([1], 1)
    run.step(loss=2.0).end()
    assert (losses(store, run), len(queries)) == ([1, 2], 2)
    shutil.rmtree(run.folder.path)
    assert losses(store, run) == []


def test_an_answer_about_many_runs_follows_each_of_them(data, store, monkeypatch):
    monkeypatch.setattr(kept, "_MAX_RUNS", 1)
    runs = [WrittenRun(data, ranks=1).step() for _ in range(2)]
    ids, query = [run.id for run in runs], "SELECT count(*) AS steps FROM steps"
    assert kept.rows(synced(store), ids, query) == [{"steps": 2}]
    runs[1].step()
    assert kept.rows(synced(store), ids, query) == [{"steps": 3}]


def test_the_oldest_answers_make_room_and_no_caller_changes_one(store, monkeypatch):
    monkeypatch.setattr(kept, "_MAX_BYTES", 2500)
    found = []

    def ask(name):
        return kept.answer(store, [], name, lambda: found.append(name) or bytearray(1000))

    for name in "abacab":
        answer = ask(name)
        assert not any(answer)
        answer[0] = 1
    assert found == ["a", "b", "c", "b"]
