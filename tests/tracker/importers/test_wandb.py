import json
import math
import os
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from random import Random

import pytest
from google.protobuf.json_format import ParseDict

from tests.support.desk import Desk
from tests.support.fuzzing import call_capped, mutated, rounds
from tests.support.wandb_client import QUIET, offline_environment
from tracker.errors import UsageError
from tracker.importers import limits
from tracker.importers.discovery import find
from tracker.importers.importer import import_sources
from tracker.importers.source_run import Options
from tracker.importers.wandb.framing import Records
from tracker.reading import Api

SCRIPT = """
import sys
import numpy as np

config = {"lr": 0.1, "opt": {"name": "adam"}, "api_key": "abcdefgh12345678"}
described = {"name": "first", "group": "g", "job_type": "train", "tags": ["a"], "notes": "why"}
run = wandb.init(project="vision", id="abc", config=config, settings=quiet, **described)
wandb.define_metric("val/*", step_metric="epoch", summary="min")
print("0%\\r100% with abcdefgh12345678")
print("trouble", file=sys.stderr)
for epoch in range(2):
    wandb.log({"epoch": epoch, "val/loss": 1.5 + epoch, "eval": {"top": {"1": 0.5}}, "ok": True})
pixels = np.zeros((4, 4, 3), "uint8")
media = {
    "image": wandb.Image(pixels, caption="black"),
    "images": [wandb.Image(pixels + 9, caption="dark"), wandb.Image(pixels + 99, caption="grey")],
    "spread": wandb.Histogram([1, 2, 3], num_bins=2),
    "table": wandb.Table(columns=["n", "text"], data=[[1, "<b>"], [2, "long" * 10]]),
    "page": wandb.Html("<p>"),
    "text": "x" * 70_000,  # which spans three blocks
}
wandb.log({"loss": float("nan"), **media}, step=10)
run.config.depth = 3
run.summary["best"] = {"epoch": 1}
run.summary["gone"] = 1
del run.summary["gone"]
run.name, run.tags = "renamed", ["a", "b"]
run.finish(exit_code=3)

wandb.init(project="vision", id="abc", resume="allow", settings=quiet)
wandb.define_metric("val/*", summary="min")
wandb.log({"loss": 0.25, "val/loss": 2.0})
wandb.finish()
"""
RICH = """
import wave
import PIL.Image
import plotly.graph_objects as go

os.mkdir("rich")
run = wandb.init(project="vision", id="rich", dir="rich", settings=quiet)
with wave.open("a.wav", "wb") as sound:
    sound.setparams((1, 2, 8000, 0, "NONE", ""))
    sound.writeframes(bytes(160))
PIL.Image.new("RGB", (4, 4)).save("v.gif")
growing = wandb.Table(columns=["n"], log_mode="INCREMENTAL")
for step in range(2):
    growing.add_data(step)
    growing.add_data(10 + step)
    wandb.log({"growing": growing})
wandb.alert("Low", "with hf_" + "a1" * 15, level="WARN")
wandb.alert("Bad", "worse", level="ERROR")
wandb.log({
    "sound": wandb.Audio("a.wav", caption="quiet"),
    "clips": [wandb.Video("v.gif", format="gif")],
    "figure": go.Figure(go.Scatter(y=[1, 2])),
    "masked": wandb.Image(pixels, masks={"m": {"mask_data": pixels[..., 0]}}),
})
with open(os.path.join(run.dir, "own.yaml"), "w") as own:
    own.write("lr: 1\\npassword: hunter2hunter2")
wandb.save("a.wav")
run.log_artifact("v.gif", name="weights", type="model")
run.summary.update({"long": "y" * 300, "result": wandb.Table(columns=["z"], data=[[7]])})
run.finish()
"""
START = 1_700_000_000


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The real client's `wandb` folder, with one run in two folders. `rich` lies beside it."""
    folder = tmp_path_factory.mktemp("client")
    with offline_environment(folder) as offline:
        environment = os.environ | offline | {"WANDB_MODE": "offline"}
        subprocess.run(
            [sys.executable, "-c", QUIET + SCRIPT + RICH], env=environment, cwd=folder, check=True
        )
    return folder / "wandb"


@pytest.fixture
def folders(recorded, tracker):
    """A copy to change: the first start's folder, and the second's."""
    shutil.copytree(recorded, "wandb", symlinks=True)
    return sorted(Path("wandb").glob("offline-run-*"), key=lambda run: not any(run.rglob("*.png")))


def framed(records):
    content = bytearray(b":W&B\xe1\xbe\0")
    for rest in records:
        is_first = True
        while is_first or rest:
            if (room := -len(content) % 32768) < 7:
                content += bytes(room)
                room = 32768
            part, rest = rest[: room - 7], rest[room - 7 :]
            kind = bytes([(2 if rest else 1) if is_first else (3 if rest else 4)])
            content += struct.pack("<IH", zlib.crc32(kind + part), len(part)) + kind + part
            is_first = False
    return bytes(content)


def encoded(record):
    from wandb.proto.wandb_internal_pb2 import Record

    return ParseDict(record, Record()).SerializeToString()


def items(values):
    """As clients before 0.18 write them: a key, and nested JSON."""
    return [{"key": key, "value_json": json.dumps(value)} for key, value in values.items()]


def row(step, at=1, **values):
    return {"history": {"item": items({"_step": step, "_timestamp": START + at, **values})}}


def write(*records, minute=0, project="p", ends=True):
    run = {"run_id": "x", "project": project, "start_time": f"2023-11-14T22:{13 + minute}:20Z"}
    path = Path(f"wandb/run-20231114_22{13 + minute}20-x/run-x.wandb")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(framed(map(encoded, [{"run": run}, *records, *[{"exit": {}}] * ends])))
    return path


def only_run(tracker):
    [run] = Api(dir=tracker.data.path).runs()
    return run


def curve(tracker, key="loss"):
    return [(one["_step"], one[key]) for one in only_run(tracker).scan_history([key])]


def test_a_run_of_the_real_client_comes_whole(tracker, folders):
    done = tracker("import", "wandb")
    run = Api(dir=tracker.data.path).run("team/vision/abc")
    assert done.stdout.startswith("Imported renamed") and only_run(tracker).id == run.id
    assert (run.group, run.tags, run.notes, run.state) == ("g", ["a", "b"], "why", "finished")
    settings = {"lr": 0.1, "opt": {"name": "adam"}, "api_key": "***", "depth": 3}
    assert (run.config, run.job_type) == ({"job_type": "train", **settings}, "train")
    assert {key: value for key, value in run.summary.items() if key[0] != "_"} == {
        "epoch": 1,
        "val/loss": 1.5,
        "eval.top.1": 0.5,
        "ok": 1,
        "loss": 0.25,
        "best.epoch": 1,
    }
    first, _, media, resumed = run.scan_history()
    assert (first["eval.top.1"], first["ok"], math.isnan(media["loss"])) == (0.5, 1, True)
    assert [one["_step"] for one in (first, media, resumed)] == [0, 10, 11]
    assert "Read as a counter that restarts" in done.stderr
    assert media["spread"] == {"_type": "histogram", "bins": [1, 2, 3], "values": [1, 2]}
    assert (media["text"], media["images.1"]["caption"]) == ("x" * 70_000, "grey")
    [black] = folders[0].glob("files/media/images/image_*")
    assert (
        tracker.data.run(run.id).path / media["image"]["path"]
    ).read_bytes() == black.read_bytes()
    cells = tracker.rows("SELECT cells->>'text' FROM table_rows ORDER BY number")
    assert cells == [("<b>",), ("long" * 10,)]
    assert "left out page: tracker has no html." in done.stderr
    lines = tracker.rows("SELECT stream, line FROM console ORDER BY number")
    assert lines == [("stdout", "100% with ***"), ("stderr", "trouble")]
    query = "SELECT data->>'name', data->>'step_metric' FROM events WHERE type = 'define_metric'"
    assert tracker.rows(query) == [("val/*", "epoch")]
    assert not any(b"abcdefgh12345678" in content for content in tracker.files().values())


def test_media_alerts_and_files_come_along_or_are_named(tracker, colleague, recorded):
    said = tracker("import", recorded.with_name("rich")).stderr
    run = only_run(tracker)
    last, folder = list(run.scan_history())[-1], tracker.data.run(run.id).path
    sound, clip, figure = (
        (folder / last[key]["path"]).read_bytes() for key in ("sound", "clips.0", "figure")
    )
    assert [sound, clip] == [recorded.with_name(name).read_bytes() for name in ("a.wav", "v.gif")]
    assert (json.loads(figure)["data"][0]["y"], last["sound"]["caption"]) == ([1, 2], "quiet")
    assert run.table("growing")[["_step", "n"]].values.tolist() == [
        [0, 0],
        [0, 10],
        [1, 1],
        [1, 11],
    ]
    assert (run.table("result")["z"].tolist(), run.summary["long"]) == ([7], "y" * 300)
    assert tracker.rows("SELECT step, severity, title, text FROM alerts ORDER BY time") == [
        (1, "warning", "Low", "with ***"),
        (1, "error", "Bad", "worse"),
    ]
    [saved] = run.files()
    with saved.download("copies") as copy:
        assert (saved.name, copy.read()) == ("own.yaml", "lr: 1\npassword: ***")
    assert sorted(line.partition("left out ")[2] for line in said.splitlines()) == [
        "a.wav: its file lies outside the run's folder.",
        "the boxes and masks of masked: tracker keeps only the image.",
        "weights: tracker has no artifacts.",
    ]
    assert not tracker.imports(recorded.with_name("rich"))[0]["changed"]
    tracker("export", "-o", "runs.zip")
    colleague("import", "runs.zip")
    assert sorted(tracker.files().values()) == sorted(colleague.files().values())


def test_a_damaged_run_does_not_keep_out_the_others(tracker, folders):
    path = write(row(0, loss=1))
    path.write_bytes(path.read_bytes().replace(b"loss", b"lost"))
    assert "run-x.wandb is damaged" in tracker("import", "wandb", code=2).stderr
    assert only_run(tracker).name == "renamed"


def test_an_older_copy_undoes_nothing(tracker):
    config = {"config": {"update": items({"phase": 1})}}
    later = {"config": {"update": items({"phase": 2})}}
    tracker("import", write(config, row(0, loss=2), later, row(1, at=9, loss=1)))
    tracker("import", write(config, row(0, loss=2), ends=False), "--tag", "copy")
    run = only_run(tracker)
    assert (run.state, run.summary["loss"], run.config) == ("finished", 1, {"phase": 2})
    assert (run.tags, run.duration) == (["copy"], 9)


def test_any_path_to_a_run_gives_the_same_run_once(tracker, folders):
    tracker("import", *folders)
    files = tracker.files()
    shutil.copytree("wandb", "copy")
    for paths in (["wandb", "copy"], ["wandb/latest-run"], [folders[0] / "run-abc.wandb"]):
        [run] = tracker.imports(*paths)
        assert (run["new"], run["changed"], tracker.files()) == (False, False, files)


def test_a_later_start_extends_the_run_and_its_end(tracker, folders):
    folders[1].rename("later")
    tracker("import", folders[0])
    assert tracker.rows("SELECT status, exit_code FROM runs") == [("failed", 3)]
    Path("later").rename(folders[1])
    assert "2 new values" in tracker("import", folders[1]).stdout
    assert tracker.rows("SELECT status, exit_code FROM runs") == [("finished", 0)]
    assert (
        tracker.rows("SELECT count(*) FROM console UNION ALL SELECT count(*) FROM table_rows")
        == [(2,)] * 2
    )


def test_an_imported_run_survives_an_archive(tracker, colleague, folders):
    tracker("import", "wandb")
    tracker("export", "-o", "runs.zip")
    colleague("import", "runs.zip")
    assert sorted(tracker.files().values()) == sorted(colleague.files().values())


@pytest.mark.parametrize("end", ["cut", "zeros"])
def test_a_torn_end_is_said_and_the_rest_comes_later(tracker, end):
    path = write(row(0, loss=1), row(1, loss=2), row(2, loss=3, text="t" * 40_000))
    whole, intact = path.read_bytes(), len(framed(list(Records(path))[:3]))
    path.write_bytes(whole[:35_000] if end == "cut" else whole[:intact] + bytes(50_000))
    assert "in the middle of a record: the job was killed" in tracker("import", path).stderr
    assert (curve(tracker), only_run(tracker).state) == ([(0, 1), (1, 2)], "crashed")
    path.write_bytes(whole)
    assert not tracker("import", path).stderr
    assert (curve(tracker), only_run(tracker).state) == ([(0, 1), (1, 2), (2, 3)], "finished")


def test_every_cut_is_a_torn_end_and_every_flipped_bit_is_damage(tracker):
    path = write(row(0, loss=1), row(1, loss=2))
    whole, records = path.read_bytes(), list(Records(path))
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        assert (found := list(Records(path))) == records[: len(found)]
    for bit in range(8 * len(whole)):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with pytest.raises(UsageError, match=r"damaged at byte|wrong header|has version"):
            list(Records(path))


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:20], "ends before it names its run"),
        (lambda whole: b"step,loss\n1,2\n", "is not a W&B run file"),
        (lambda whole: b"PK\x03\x04" + whole, "is not a W&B run file"),
        (lambda whole: whole[:6] + b"\x01" + whole[7:], "version 1 of W&B's format"),
        (lambda whole: whole.replace(b"loss", b"lost"), "is damaged at byte"),
        (lambda whole: whole[:7] + bytes(32761) + whole[7:], "is damaged at byte 7"),
        (lambda whole: framed([b"\xff" * 9]), "cannot be read"),
        (lambda whole: framed([encoded(row(0, loss=1))]), "does not say of which run"),
        (lambda whole: framed([bytes(100_001)]), "has a record of over"),
        (
            lambda whole: write(row(0, a=json.loads('{"a":' * 40 + "1" + "}" * 40))).read_bytes(),
            "32 levels",
        ),
        (
            lambda whole: write(row(0, **{f"k{n}": n for n in range(101)})).read_bytes(),
            "over 100 keys",
        ),
    ],
)
def test_a_damaged_or_oversized_file_is_refused_and_leaves_no_run(
    tracker, monkeypatch, change, cause
):
    monkeypatch.setattr(limits, "RECORD_BYTES", 100_000)
    monkeypatch.setattr(limits, "KEYS", 100)
    path = write(row(0, loss=1))
    path.write_bytes(change(path.read_bytes()))
    refusal = tracker.refusal("import", "wandb")
    assert cause in refusal and "run-x.wandb" in refusal and not tracker.files()


def test_a_file_of_an_old_client(tracker):
    stats = {"cpu": 24.5, "network": {"sent": 7}, "proc.memory.rssMB": 2, "gpu.1.gpu": 80}
    packed = {
        "_type": "histogram",
        "values": [3, 4],
        "packedBins": {"min": 1, "size": 2, "count": 2},
    }
    write(
        {"metric": {"name": "acc", "summary": {"max": True, "mean": True}}},
        {"output": {"output_type": "STDOUT", "line": "old\n"}},
        row(0, acc=1, eval={"loss": 2, "spread": packed}, words=["a", 1]),
        {"stats": {"item": items(stats)}},
        {"exit": {"exit_code": 255}},
        row(1, acc=0, big=10**400),
        {"summary": {"update": items({"acc": {"max": 1, "mean": 0.5}, "mine": "x", "_step": 1})}},
        ends=False,
    )
    tracker("import", "wandb")
    run = only_run(tracker)
    first, _ = run.scan_history()
    assert (run.name, run.state, run.created_at) == ("x", "killed", "2023-11-14T22:13:20Z")
    assert (first["eval.spread"]["bins"], first["words"]) == ([1, 3, 5], '["a", 1]')
    results = {"acc.max": 1, "acc.mean": 0.5, "eval.loss": 2, "big": math.inf, "mine": "x"}
    assert run.summary == results | {"_step": 1, "_runtime": 1, "_timestamp": START + 1}
    assert tracker.rows("SELECT line FROM console") == [("old",)]
    system = {"cpu": 24.5, "network.sent": 7, "memory_bytes": 2 << 20, "gpu.1.percent": 80}
    assert dict(tracker.rows("SELECT key, value FROM system")) == system


def test_typed_system_metrics_and_the_environment(tracker):
    gpu = {"type": "NVIDIA_GPU", "index": 2, "utilization_ratio": 0.0}
    environment = {
        "program": "train.py",
        "args": ["--password", "hunter2hunter2"],
        "python": "3.12",
    }
    sample = {"process": {"rss_bytes": 5}, "accelerators": [gpu]}
    write({"stats": {"sample": sample}}, {"environment": environment | {"git": {"commit": "c0"}}})
    tracker("import", "wandb")
    assert dict(tracker.rows("SELECT key, value FROM system")) == {
        "memory_bytes": 5,
        "gpu.2.percent": 0,
    }
    facts = only_run(tracker).metadata
    assert (facts["command"], facts["git_commit"]) == (["train.py", "--password", "***"], "c0")


@pytest.mark.parametrize(
    "steps, logged_until, expected, note",
    [
        ([3, 4], 1, [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)], ""),
        ([1], 1, [(0, 0), (1, 1)], "Read as a resume"),
        ([0, 1], 1, [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)], "counter that restarts"),
        ([0, 1], 90, [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0)], "Every value is kept"),
    ],
)
def test_where_the_steps_of_a_second_start_go(tracker, steps, logged_until, expected, note):
    write(*(row(step, at=logged_until, loss=0) for step in range(3)))
    write(*(row(step, at=61, loss=1) for step in steps), minute=1)
    said = tracker("import", "wandb").stderr
    assert note in said and bool(said) == bool(note)
    assert tracker.rows("SELECT step, value FROM metrics ORDER BY ALL") == expected


def test_one_id_in_two_projects_is_two_runs_and_a_start_that_wrote_nothing_is_passed_over(tracker):
    write(row(0, loss=1))
    write(row(0, loss=2), minute=1, project="other")
    write(minute=2).write_bytes(b"")
    assert "is empty" in tracker("import", "wandb").stderr
    assert tracker.rows("SELECT project FROM runs ORDER BY 1") == [("other",), ("p",)]


def test_no_path_or_link_leads_out_of_the_runs_folder(tracker):
    png = b"\x89PNG\r\n\x1a\nprivate"
    Path("private.png").write_bytes(png)
    paths = {"up": "../../../private.png", "absolute": str(Path("private.png").resolve())}
    paths |= {"link": "media/link", "lost": "lost", "pipe": "pipe", "null": "a\0", "loop": "loop"}
    images = {key: {"_type": "image-file", "path": path} for key, path in paths.items()}
    files = write(row(0, loss=1, **images)).with_name("files")
    (files / "media").mkdir(parents=True)
    (files / "media/link").symlink_to(paths["absolute"])
    (files / "loop").symlink_to("loop")
    os.mkfifo(files / "pipe")
    said = tracker("import", "wandb").stderr
    assert "left out absolute, link and up: its file lies outside the run's folder." in said
    assert all(key in said for key in paths)
    assert curve(tracker) == [(0, 1)] and not tracker.rows("FROM media")
    assert png not in tracker.files().values()


STRANGERS = [None, True, -1, 10**30, 1e300, math.nan, "", "\ud800", [], [[1]], {}, {"_type": 1}]


def strange(value, random):
    """With one part of it replaced."""
    if isinstance(value, dict | list) and value and random.random() < 0.8:
        place = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[place] = strange(value[place], random)
        return value
    return random.choice(STRANGERS)


def damage_and_import(source, folder, rounds):
    from wandb.proto.wandb_internal_pb2 import Record

    path, desk = Path(source), Desk(Path(folder))
    intact = list(Records(path))
    outcomes = set()
    for seed in range(rounds):
        # An id of its own, or each would be compared with all the runs before it.
        random, records = (
            Random(seed),
            [one.replace(b"\n\3abc", b"\n\3%03d" % seed) for one in intact],
        )
        for _ in range(0 if seed % 3 == 0 else random.choice([1, 4])):
            index = random.randrange(len(records))
            if seed % 3 == 1:  # under a checksum that fits
                records[index] = mutated(records[index], random)
                continue
            record = Record.FromString(records[index])
            lists = record.history.item, record.summary.update, record.run.config.update
            for item in (item for own in lists for item in own if random.random() < 0.2):
                item.value_json = json.dumps(strange(json.loads(item.value_json), random))
            records[index] = record.SerializeToString()
        content = framed(records)
        path.write_bytes(mutated(content, random) if seed % 3 == 0 else content)
        before = len(desk.data.runs())
        outcome = import_sources(find(path, desk.data.path), desk.data, Options(), lambda _: None)
        outcomes.add(bool(outcome.runs))
        assert outcome.runs or (outcome.refusals and len(desk.data.runs()) == before), seed
    runs = Api(dir=folder).runs()
    runs.to_dataframe(), runs.histories()
    assert outcomes == {True, False} and len(runs) == len(desk.data.runs())
    assert not desk.rows("FROM coverage WHERE contains(not_checked::VARCHAR, 'damaged')")
    desk("export", "-o", f"{folder}.zip")
    Desk(Path(f"{folder}-colleague"))("import", f"{folder}.zip")


@rounds(45, 900)
def test_whatever_a_file_holds_it_is_imported_or_refused(tracker, folders, rounds):
    folders[0].rename("alone")
    source = str(Path("alone/run-abc.wandb").resolve())
    call_capped(damage_and_import, source, str(tracker.data.path), rounds, seconds=60 + rounds)
