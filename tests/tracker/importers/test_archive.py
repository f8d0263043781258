import json
import math
import stat
import zipfile
from array import array
from pathlib import Path

import pytest

from tests.support.writing import WrittenRun
from tracker.exporters import archive as archive_format
from tracker.exporters.archive import MANIFEST
from tracker.importers import limits
from tracker.logs.compression import MIN_BYTES, compress_now
from tracker.runners.probe import events
from tracker.runners.probe.log import line_of, pack

PROCESS = {"type": "process", "time": 1, "format": 1, "role": "import", "host": "h", "pid": 1}
LOG = line_of(PROCESS)
DEEP = json.loads("[" * 40 + "]" * 40)


def views(desk):
    rows = {view.name: desk.rows(f'FROM "{view.name}"') for view in desk.store.views()}
    return {name: sorted(map(repr, found)) for name, found in rows.items()}


def eventful_run(data, **description):
    run = WrittenRun(data, ranks=3, config={"lr": 0.1}, **description).step(3).step(3, drifted=[2])
    (run.folder.path / "media").mkdir()
    (run.folder.path / "media" / "a1.png").write_bytes(b"picture")
    for log in run.ranks:
        log.write(events.MetricsEvent(step=1, values={"loss": math.nan, "précision": 1 / 3}))
        log.write(events.MediaEvent(step=1, key="digit", kind="image", file="media/a1.png"))
        log.write(events.ConsoleEvent(stream="stdout", lines=["=1+1"]))
        log.write(events.SystemEvent(values={"cpu_percent": 50}))
        log.write(events.SavedEvent(path="model.pt", step=6, bytes=10))
        entry = events.Collective(step=1, group="0", seq=1, op="all_reduce")
        log.write(events.CollectivesEvent(entries=[entry]))
    return run


def handmade(members, manifest='{"format": 1, "modified": {}}'):
    with zipfile.ZipFile("made.zip", "w") as archive:
        archive.writestr(MANIFEST, manifest)
        archive.writestr("runs/good/import-a.jsonl", LOG)
        for name, content in members.items():
            archive.writestr(name, content)
    return "made.zip"


def test_an_archive_imports_into_an_empty_store_with_every_view_equal(tracker, colleague):
    first = eventful_run(tracker.data, run_id="sweep=1+a@b").end()
    first.folder.edit(events.UpdateEvent(name="renamed", add_tags=["best"]))
    second = eventful_run(tracker.data)
    second.ranks[0].write(events.ConsoleEvent(stream="stdout", lines=["x" * MIN_BYTES]))
    compress_now(second.end(code=1).folder)
    assert any(log.is_compressed for log in second.folder.logs())
    Path("t.csv").write_text("step,loss\n1,0.5\n")
    tracker("import", "t.csv")

    tracker("export", "-o", "all.zip")
    colleague("import", "all.zip")

    assert views(colleague) == views(tracker)
    assert ("renamed", ["best"]) in colleague.rows("SELECT name, tags FROM runs")
    assert ("replica_desync", [2]) in colleague.rows("SELECT kind, ranks FROM findings")
    assert len(colleague.rows("FROM checksums")) == 2 * 3 * 7 * 3
    assert (colleague.data.run(first.id).path / "media/a1.png").read_bytes() == b"picture"
    for desk in (tracker, colleague):
        before = desk.files()
        assert not any(run["changed"] for run in desk.imports("all.zip"))
        assert desk.files() == before


def test_a_later_archive_extends_a_run_and_an_earlier_one_takes_nothing_away(tracker, colleague):
    run = WrittenRun(tracker.data).step(2)
    tracker("export", "-o", "early.zip")
    run.step(2).end()
    tracker("export", "-o", "late.zip")
    for name in ("early.zip", "late.zip", "early.zip"):
        colleague("import", name)
        colleague.store.sync()
    assert views(colleague) == views(tracker)


def test_only_the_named_runs_and_none_of_their_other_files_are_archived(tracker):
    WrittenRun(tracker.data, "other").end()
    run = eventful_run(tracker.data, name="chosen").end()
    Path("private").write_text("not for sharing")
    (run.folder.path / "media" / "link.png").symlink_to(Path("private").absolute())
    (run.folder.path / "model.pt").touch()
    tracker("export", "chosen", "--format", "archive")
    with zipfile.ZipFile("tracker-export.zip") as archive:
        names = {name.removeprefix(f"runs/{run.id}/") for name in archive.namelist()}
    assert names == {MANIFEST, "media/a1.png", *(log.path.name for log in run.folder.logs())}


def test_an_archive_never_rewrites_a_log(tracker, snapshot):
    tracker("import", handmade({}))
    before = tracker.files()
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr(MANIFEST, json.dumps({"format": 1, "modified": {}}))
        archive.writestr("runs/good/import-a.jsonl", line_of(PROCESS | {"host": "another"}))
    assert tracker.refusal("import", "other.zip") == snapshot
    assert tracker.files() == before


def test_an_archive_adds_nothing_to_another_run_that_has_its_id(tracker, colleague, snapshot):
    for desk in (tracker, colleague):
        WrittenRun(desk.data, run_id="sweep-1").step().end()
    colleague("export", "-o", "theirs.zip")
    before = tracker.files()
    assert tracker.refusal("import", "theirs.zip") == snapshot
    assert tracker.refusal("import", handmade({"runs/latest/a.jsonl": LOG})) == snapshot
    assert tracker.files() == before


@pytest.mark.parametrize(
    "name",
    [
        "../../../out.jsonl",
        "runs/a/../../../../../out.jsonl",
        "runs/a/../good/out.jsonl",
        "runs\\..\\..\\out.jsonl",
        "{here}/out.jsonl",
    ],
)
def test_an_archive_with_a_path_out_of_its_run_is_refused_whole(tracker, tmp_path, name):
    name = name.format(here=tmp_path)
    assert name in tracker.refusal("import", handmade({name: LOG}))
    assert not list(tmp_path.rglob("*.jsonl"))


def test_nothing_but_logs_and_images_is_unpacked_and_never_as_a_link(tracker, tmp_path, snapshot):
    link = zipfile.ZipInfo("runs/good/media/link.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    others = [
        "probe/sitecustomize.py",
        "runs/good/state.pickle",
        "runs/.import/import-a.jsonl",
        "runs/good/folder.jsonl/a.png",
        f"runs/good/{'é' * 190}.jsonl",
    ]
    archive = handmade({link: str(tmp_path), **dict.fromkeys(others, LOG)})
    assert tracker("import", archive).stderr == snapshot
    found = [path for path in tracker.data.path.rglob("*") if not path.is_dir()]
    assert {path.name for path in found} == {"import.lock", "import-a.jsonl", "link.png"}
    assert not any(path.is_symlink() or path.stat().st_mode & 0o111 for path in found)


MEDIA = {"type": "media", "time": 2, "key": "k", "kind": "image"}
BAD_LOGS = {
    "image elsewhere": LOG + line_of(MEDIA | {"file": "../b.png"}),
    "image elsewhere, after damage": LOG + b"torn" + line_of(MEDIA | {"file": "../b.png"}),
    "wrong type": LOG + line_of({"type": "run", "time": 2, "name": 7}),
    "missing field": LOG + line_of({"type": "ended", "time": 2}),
    "too many ranks": line_of(PROCESS | {"world_size": 10**12}),
    "time past any date": LOG + line_of({"type": "exit", "time": 1e300}),
    "too deep": LOG + line_of({"type": "run", "time": 2, "config": {"a": DEEP}}),
    "too deep, in an unknown field": LOG + line_of({"type": "exit", "time": 2, "later": DEEP}),
    "too deep, in an unknown event": LOG + line_of({"type": "later", "time": 2, "a": DEEP}),
    "newer": line_of(PROCESS | {"format": 99, "role": 7}),
}


@pytest.mark.parametrize("case", BAD_LOGS)
def test_one_bad_run_refuses_the_whole_archive(tracker, case, snapshot):
    archive = handmade({"runs/next/import-a.jsonl": BAD_LOGS[case]})
    assert tracker.refusal("import", archive) == snapshot
    assert not tracker.data.runs()


def test_a_packed_time_past_any_date_refuses_an_archive(tracker):
    packed = {"type": "packed_metrics", "time": 2, "keys": ["x"], "values": pack(array("d", [1]))}
    log = LOG + line_of(packed | {"times": pack(array("d", [1e300]))})
    said = tracker.refusal("import", handmade({"runs/next/import-a.jsonl": log}))
    assert "`times` of `packed_metrics` is out of range" in said


def test_a_damaged_line_and_an_event_of_a_later_version_do_not_refuse_an_archive(tracker):
    metrics = line_of({"type": "metrics", "time": 3, "step": 1, "values": {"x": 2}})
    log = LOG + metrics.replace(b'"x"', b'"y"') + line_of({"type": "new", "time": 2}) + metrics
    tracker("import", handmade({"runs/next/import-a.jsonl": log}))
    assert tracker.rows("SELECT key, value FROM metrics") == [("x", 2)]


@pytest.mark.parametrize("manifest", ['{"format": 2}', "[]"], ids=["newer", "damaged"])
def test_a_manifest_that_cannot_be_followed_is_refused(tracker, manifest, snapshot):
    assert tracker.refusal("import", handmade({}, manifest)) == snapshot


@pytest.mark.parametrize(
    ("module", "limit"),
    [(archive_format, "MAX_BYTES"), (limits, "RECORD_BYTES")],
    ids=["all", "line"],
)
def test_an_archive_over_a_limit_is_refused(tracker, monkeypatch, module, limit, snapshot):
    monkeypatch.setattr(module, limit, 1024)
    assert tracker.refusal("import", handmade({"runs/a/big.jsonl": "x" * 2000})) == snapshot
    assert not tracker.data.runs()


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[:-30], lambda whole: whole.replace(b'"pid"', b'"dip"')],
    ids=["cut", "changed"],
)
def test_a_damaged_archive_is_refused(tracker, damage, snapshot):
    path = Path(handmade({}))
    path.write_bytes(damage(path.read_bytes()))
    assert tracker.refusal("import", path) == snapshot
    assert not tracker.data.runs()


def test_an_image_may_be_larger_than_a_line_of_a_log(tracker, colleague, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_BYTES", 10_000)
    run = eventful_run(tracker.data).end()
    (run.folder.path / "media" / "a1.png").write_bytes(picture := bytes(20_000))
    tracker("export", "-o", "all.zip")
    colleague("import", "all.zip")
    assert (colleague.data.run(run.id).path / "media/a1.png").read_bytes() == picture


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_BYTES"])
def test_an_archive_that_is_too_large_to_import_is_not_written(tracker, monkeypatch, limit):
    eventful_run(tracker.data).end()
    monkeypatch.setattr(archive_format, limit, 2)
    assert tracker.refusal("export", "-o", "all.zip")
    assert not list(Path().iterdir())
