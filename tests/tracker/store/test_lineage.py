from tests.support.history import synced
from tests.support.writing import WrittenRun
from tracker.runners.probe.events import LoadedEvent, SavedEvent, SavedTensor
from tracker.store import lineage

FROZEN = 2**64 - 1


def tensors(*digests):
    return [
        SavedTensor(f"{at}.weight", [1], "float32", f"{d:016x}") for at, d in enumerate(digests)
    ]


def save(run, digest):
    event = SavedEvent(path=f"/out/{digest}.pt", step=run.steps, bytes=8)
    event.tensors = tensors(FROZEN, digest)
    run.ranks[0].write(event)


def test_many_files_find_their_saves_in_a_few_queries(data, store, monkeypatch):
    run = WrittenRun(data, ranks=1)
    for step in range(1, 41):
        save(run.step(), step)
    queries, rows = [], synced(store).rows
    monkeypatch.setattr(store, "rows", lambda *query: queries.append(query) or rows(*query))
    files = {f"/moved/{step}.pt": {FROZEN, step} for step in range(1, 41)}
    found = lineage.closest_saves(store, files | {"/out/7.pt": {99}, "/other.pt": {0, 99}})
    assert [(found[path][0].step, found[path][0].missing) for path in files] == [
        (step, []) for step in range(1, 41)
    ]
    assert [(one.step, one.missing) for one in found["/out/7.pt"]] == [
        (7, ["0.weight", "1.weight"])
    ]
    assert found["/other.pt"] == [] and len(queries) == 3


def test_a_load_belongs_to_the_latest_equal_save_whichever_run_is_asked_about(data, store):
    for name in ("earlier", "later"):
        save(WrittenRun(data, name, 1, run_id=name).step(), 5)
    load = LoadedEvent(path="/copy.pt", step=0, tensors=tensors(FROZEN, 5))
    WrittenRun(data, "tuned", 1, run_id="tuned").ranks[0].write(load)
    earlier, later, tuned = (
        lineage.of_run(synced(store), n) for n in ("earlier", "later", "tuned")
    )
    assert earlier == lineage.Lineage([], [])
    assert [one.source_run_id for one in tuned.loaded] == ["later"]
    assert later.loaded_by == tuned.loaded
