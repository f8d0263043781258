from tests.support.writing import WrittenRun
from tracker.store import Store


def test_edits_apply_in_order_rewrite_no_log_and_survive_a_rebuild(cli, data):
    run, store = WrittenRun(data, "draft", tags=["old"]).step().end(), Store(data)
    logs = {log.path: log.path.read_bytes() for log in run.folder.logs()}
    cli.here("tag", "draft", "best", "it's", "--note", "<b>good</b>", "--archive")
    assert (store.run(run.id).tags, store.run(run.id).archived) == (["old", "best", "it's"], True)
    cli.here("tag", "draft", "best", "--remove", "old", "--name", "final", "--unarchive")
    cli.here("rebuild")
    row = store.run(run.id)
    assert (row.name, row.tags, row.notes) == ("final", ["best", "it's"], "<b>good</b>")
    assert (row.archived, row.status) == (False, "finished")
    cli.here("tag", "final", "--note", "")
    assert not store.run(run.id).notes
    assert {path: path.read_bytes() for path in logs} == logs


def test_looking_or_a_bad_request_writes_nothing(cli, data):
    run = WrittenRun(data, "draft").end()
    logs = run.folder.logs()
    assert "no tags" in cli.here("tag", "draft").stdout
    assert "no run 'daft'" in cli.here("tag", "daft", "best", code=2).stderr
    assert "empty" in cli.here("tag", "draft", "best", " ", code=2).stderr
    assert "empty" in cli.here("tag", "draft", "--name", "", code=2).stderr
    assert run.folder.logs() == logs
