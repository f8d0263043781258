import json
import shutil

from tests.support.writing import WrittenRun


def test_a_pulled_run_has_its_findings_images_and_edits(one, other, history, snapshot):
    run = WrittenRun(one.data, "drifted", 3, run_id="abcdef").step(2).step(2, drifted=[2]).end()
    (run.folder.path / "media").mkdir()
    (run.folder.path / "media" / "sample.png").write_bytes(b"\x89PNG")
    one("tag", "drifted", "--note", "look at rank 2")
    one.finish("unwanted", run_id="012345")
    one("publish")
    assert other("pull", "abc").stdout == snapshot
    findings = other("findings", "drifted", "--json").stdout
    assert [found["kind"] for found in json.loads(findings)] == ["replica_desync"]
    assert findings == one("findings", "drifted", "--json").stdout
    assert other.rows("SELECT name, notes FROM runs") == [("drifted", "look at rank 2")]
    assert (other.data.run("abcdef").path / "media" / "sample.png").read_bytes() == b"\x89PNG"


def test_pulling_again_fetches_only_new_edits_and_keeps_local_ones(one, other, history, snapshot):
    one.finish("run")
    one("publish")
    other("pull", "latest")
    other("tag", "run", "local")
    assert other("pull", "run").stdout == snapshot(name="unchanged")
    one("tag", "run", "--name", "renamed")
    one("publish")
    next(history.glob("data/run/*/job.zip")).unlink()
    assert other("pull", "renamed").stdout == snapshot(name="updated")
    assert other.rows("SELECT name, tags FROM runs") == [("renamed", ["local"])]


def test_a_bad_archive_leaves_no_half_run_and_stops_no_other(one, other, history):
    for name in ("cut", "swapped", "missing", "sound"):
        one.finish(name)
    one("publish")
    archives = {path.parts[-3]: path for path in history.glob("data/*/*/job.zip")}
    shutil.copyfile(archives["cut"], archives["swapped"])
    archives["cut"].write_bytes(archives["cut"].read_bytes()[:-30])
    archives["missing"].unlink()
    result = other("pull", "cut", "swapped", "missing", "sound", code=125)
    cut, swapped, missing = result.stderr.splitlines()
    assert f"{archives['cut']} is damaged or cut short" in cut
    assert "does not hold run swapped alone" in swapped
    assert "cannot fetch data/missing/" in missing
    assert [run.id for run in other.data.runs()] == ["sound"]


def test_an_unknown_run_is_refused_with_the_command_that_lists_them(one, other, history):
    one.finish("run")
    one("publish")
    assert f"`tracker runs --history {history}` lists them" in other.refusal("pull", "absent")
    assert not other.data.path.exists()
