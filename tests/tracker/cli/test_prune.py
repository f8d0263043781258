import time

import pytest

from tracker.runners.probe.events import EndedEvent, ProcessEvent, RunEvent
from tracker.runners.probe.log import Log


def write_run(data, run_id, days_ago, code=0, **description):
    """With code None it is still going."""
    then = time.time() - days_ago * 86_400
    log = Log(data.new_run(run_id).path, ProcessEvent(role="supervisor", time=then))
    log.write(RunEvent(time=then, **description))
    if code is not None:
        log.write(EndedEvent(time=then, code=code))
    log.close()


def test_it_deletes_only_old_runs_that_no_one_has_marked(cli, data, snapshot):
    write_run(data, "recent", 6)
    write_run(data, "going", 0, code=None)
    write_run(data, "plain", 8)
    write_run(data, "failed", 40, code=1)
    write_run(data, "archived", 40, archived=True)
    write_run(data, "other", 40, project="other")
    write_run(data, "tagged", 40, tags=["paper"])
    write_run(data, "noted", 40, notes="keep")

    def deleted_by(*options, code=0):
        before = set(data.runs())
        cli.here("prune", "--older-than", *options, code=code)
        return {folder.id for folder in before - set(data.runs())}

    assert deleted_by("1w", "--dry-run", "--yes") == deleted_by("1w", code=2) == set()
    assert deleted_by("30d", "--yes", "--status", "failed") == {"failed"}
    assert deleted_by("30d", "--yes", "--archived") == {"archived"}
    assert deleted_by("30d", "--yes", "--project", "other") == {"other"}
    assert cli.here("prune", "--older-than", "30d").stdout == snapshot
    assert deleted_by("168 H", "--yes") == {"plain"}
    assert deleted_by("1w", "--yes", "--include-tagged") == {"tagged", "noted"}
    assert deleted_by("0s", "--yes") == {"recent"}


@pytest.mark.parametrize("age", ["30", "3m", "-1d", "soon", ""])
def test_an_age_that_could_mean_anything_is_refused(cli, data, age):
    write_run(data, "old", 400)
    error = cli.here("prune", "--older-than", age, "--yes", code=2).stderr
    assert "such as 30d" in error and error.count("\n") == 1
    assert data.runs()


def test_a_run_with_files_of_the_scripts_own_is_kept_and_they_are_named(cli, data):
    for run_id in ("model", "plain"):
        write_run(data, run_id, 8)
        (data.run(run_id).path / "files" / "epoch-1").mkdir(parents=True)
    (data.run("model").path / "files" / "epoch-1" / "best.pt").touch()
    assert "epoch-1/best.pt" in cli.here("prune", "--older-than", "1w", "--yes").stdout
    assert [run.id for run in data.runs()] == ["model"]
    for command in (["delete", "model"], ["prune", "--older-than", "1w", "--include-files"]):
        assert "epoch-1/best.pt" in cli.here(*command, input="n\n", code=2).stdout
    cli.here("prune", "--older-than", "1w", "--include-files", "--yes")
    assert not data.runs()


def test_a_run_whose_run_dir_links_to_saved_files_is_kept(cli, data, tmp_path):
    write_run(data, "linked", 8)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "best.pt").touch()
    data.run("linked").files.symlink_to(tmp_path / "checkpoints")
    cli.here("prune", "--older-than", "1w", "--yes")
    assert data.runs()
