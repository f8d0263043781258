import importlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from tests.tracker.importers.test_fuzzing import framed
from tracker.importers import tfevents

VALUES = [0.1, -2.5e-30, 3e38, -0.0, math.nan, math.inf, -math.inf]


def write(folder, values, start=0, writer_class=SummaryWriter, **options):
    with writer_class(folder, **options) as writer:
        for step, value in enumerate(values, start):
            writer.add_scalar("train/loss", value, step, walltime=1_700_000_000 + step)


def single(name, values):
    return [(name, "train/loss", step, repr(float(np.float32(v)))) for step, v in enumerate(values)]


def test_every_value_and_time_equals_what_tensorboard_reads(tracker):
    write("logs/a", [*VALUES, *np.random.default_rng(0).normal(size=2000)])
    tracker("import", "logs")
    theirs = EventAccumulator("logs/a", size_guidance={"scalars": 0}).Reload().Scalars("train/loss")
    ours = tracker.rows("SELECT step, epoch(time), value FROM metrics ORDER BY step")
    assert len(ours) == 2007
    assert repr(ours) == repr([(event.step, event.wall_time, event.value) for event in theirs])
    assert tracker.rows("SELECT DISTINCT rank, source FROM metrics") == [(None, "import")]


def test_tensorboardx_files_import(tracker):
    from tensorboardX import SummaryWriter

    write("x", VALUES, writer_class=SummaryWriter)
    tracker("import", "x")
    assert tracker.metrics() == single("x", VALUES)


def test_scalars_written_as_tensors_keep_their_precision(tracker):
    with SummaryWriter("logs/torch") as writer:
        writer.add_scalar("single", 0.1, 2**40, new_style=True)
        writer.add_scalar("double", 0.1, 1, new_style=True, double_precision=True)
    writer = Writer("logs/own")
    writer.add_scalar("précision", 0.5, step=3)
    writer.close()
    tracker("import", "logs")
    assert tracker.metrics() == [
        ("own", "précision", 3, "0.5"),
        ("torch", "double", 1, "0.1"),
        ("torch", "single", 2**40, "0.10000000149011612"),
    ]


def test_text_histograms_and_images_are_kept_and_the_rest_is_named(tracker, snapshot):
    with SummaryWriter("run") as writer:
        writer.add_text("sample", "<b>hello</b>", 1)
        writer.add_histogram("weights", np.arange(100.0), 2, bins=4)
        writer.add_image("digit", torch.ones(3, 4, 4), 3)
        writer.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.8]), 4)
    assert tracker("import", "run").stderr == snapshot
    media = {key: json.loads(data) for key, data in tracker.rows("SELECT key, data FROM media")}
    assert media["sample"] == {"text": "<b>hello</b>"}
    assert sum(media["weights"]["counts"]) == 100
    assert media["weights"]["edges"][-5:] == [0, 24.75, 49.5, 74.25, 99]
    [image] = EventAccumulator("run").Reload().Images("digit")
    [run] = tracker.data.runs()
    assert (run.path / media["digit"]["file"]).read_bytes() == image.encoded_image_string
    assert [run["changed"] for run in tracker.imports("run")] == [False]


def test_hyperparameters_become_the_config_without_their_secrets(tracker):
    with SummaryWriter("sweep") as writer:
        given = {"lr": 0.01, "depth": 4, "optimizer": "adam", "api_key": "hunter2"}
        writer.add_hparams(given, {"accuracy": 0.5}, run_name="trial")
    tracker("import", "sweep")
    assert tracker.configs()["trial"] == given | {"api_key": "***"}


def test_a_second_import_adds_nothing_even_from_a_moved_folder(tracker):
    write("logs/a", VALUES)
    [first] = tracker.imports("logs")
    before = tracker.files()
    shutil.move("logs", "moved")
    for path in ("moved", "moved/a", *Path("moved/a").iterdir()):
        assert tracker.imports(path) == [first | {"new": False, "changed": False}]
    assert tracker.files() == before


def test_a_resumed_run_adds_only_its_new_values(tracker):
    write("run", [3, 2, 1])
    tracker("import", "run")
    write("run", [1, 0.5], start=2, filename_suffix=".resumed")
    assert [(run["new"], run["changed"]) for run in tracker.imports("run")] == [(False, True)]
    assert tracker.metrics() == single("run", [3, 2, 1, 0.5])


@pytest.mark.parametrize("options", [{"purge_step": 2}, {}])
def test_a_resume_replaces_the_steps_that_it_abandoned(tracker, options, snapshot):
    write("run", [4, 3, 9, 99, math.nan])
    write("run", [2, 1], start=2, filename_suffix=".resumed", **options)
    assert tracker("import", "run").stderr == snapshot
    assert tracker.metrics() == single("run", [4, 3, 2, 1])
    assert tracker.rows("SELECT final_loss FROM runs") == [(1,)]


def test_a_purge_also_drops_the_tags_that_are_not_logged_again(tracker):
    with SummaryWriter("run") as writer:
        writer.add_scalar("train/loss", 4, 0)
        writer.add_scalar("accuracy", 0, 5)
    write("run", [3], start=1, filename_suffix=".resumed", purge_step=1)
    tracker("import", "run")
    assert tracker.metrics() == single("run", [4, 3])


def test_ranks_that_write_one_folder_at_once_lose_nothing(tracker, snapshot):
    with SummaryWriter("run") as one, SummaryWriter("run", filename_suffix=".1") as other:
        for step in range(1, 6):
            one.add_scalar("loss", 1, step)
            other.add_scalar("loss", 2, step)
    assert tracker("import", "run").stderr == snapshot
    assert tracker.rows("SELECT count(*), max(step) FROM metrics") == [(10, 5)]


@pytest.mark.parametrize("steps", [[0, 1, 2, 0, 1], [None] * 5], ids=["restarts", "not given"])
def test_a_step_that_restarts_or_is_not_given_is_counted_on(tracker, steps, snapshot):
    with SummaryWriter("run") as writer:
        for step, value in zip(steps, [5, 4, 3, 2, 1], strict=True):
            writer.add_scalar("train/loss", value, step)
    assert tracker("import", "run").stderr == snapshot
    assert tracker.metrics() == single("run", [5, 4, 3, 2, 1])


@pytest.mark.parametrize("module", ["torch.utils.tensorboard", "tensorboardX"])
def test_the_folders_that_one_writer_makes_are_one_run(tracker, module):
    with importlib.import_module(module).SummaryWriter("logs/run") as writer:
        writer.add_scalar("accuracy", 0.25, 1)
        writer.add_scalars("my/loss", {"train": 1, "val_set": 2}, 1)
        writer.add_hparams({"lr": 0.5}, {"accuracy": 0.75})
    write("logs/run/nested", [7])
    assert not tracker("import", "logs").stderr
    assert tracker.metrics() == [
        ("run", "accuracy", 1, "0.25"),
        ("run", "hparam/accuracy", None, "0.75"),
        ("run", "my/loss/train", 1, "1.0"),
        ("run", "my/loss/val_set", 1, "2.0"),
        *single("run/nested", [7]),
    ]
    assert tracker.configs()["run"] == {"lr": 0.5}


def test_a_writer_with_several_sets_of_hyperparameters_holds_a_run_for_each(tracker):
    with SummaryWriter("sweep") as writer:
        for depth in (2, 4):
            writer.add_hparams({"depth": depth}, {"accuracy": 1 / depth})
    tracker("import", "sweep")
    assert sorted(config["depth"] for config in tracker.configs().values()) == [2, 4]


def test_a_writer_for_each_split_gives_one_run(tracker):
    for split, value in [("train", 1), ("validation", 2)]:
        with SummaryWriter(f"fit/{split}") as writer:
            writer.add_scalar("loss", value, 0)
    tracker("import", "fit")
    assert tracker.metrics() == [
        ("fit", "train/loss", 0, "1.0"),
        ("fit", "validation/loss", 0, "2.0"),
    ]


def test_two_runs_forked_from_one_folder_stay_apart(tracker):
    write("logs/a", [3])
    shutil.copytree("logs/a", "logs/b")
    write("logs/a", [2], start=1)
    write("logs/b", [1], start=1)
    tracker("import", "logs")
    assert not any(run["changed"] for run in tracker.imports("logs"))
    assert tracker.metrics() == single("a", [3, 2]) + single("b", [3, 1])


def test_an_event_that_is_still_being_written_arrives_with_the_next_import(tracker):
    write("run", [3, 2, 1])
    [path] = Path("run").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-7])
    assert not tracker("import", "run").stderr
    assert tracker.metrics() == single("run", [3, 2])
    path.write_bytes(whole)
    tracker("import", "run")
    assert tracker.metrics() == single("run", [3, 2, 1])


@pytest.mark.parametrize("place", ["length", "content"])
def test_damage_costs_one_event_and_is_reported(tracker, place, snapshot):
    write("run", [4, 3, 2, 1], start=1)
    [path] = Path("run").iterdir()
    content = bytearray(path.read_bytes())
    start = 0
    for _ in range(2):
        start += 16 + int.from_bytes(content[start : start + 8], "little")
    content[start + (0 if place == "length" else 20)] ^= 0xFF
    path.write_bytes(content)
    assert tracker("import", "run").stderr.replace(path.name, "FILE") == snapshot
    assert [step for _, _, step, _ in tracker.metrics()] == [1, 3, 4]


def test_a_file_that_only_has_the_name_of_an_event_file_is_refused(tracker, snapshot):
    Path("events.out.tfevents.1.host").write_text("version https://git-lfs.example/spec/v1\n")
    assert tracker("import", ".", code=2).stderr == snapshot
    assert not tracker.data.runs()


@pytest.mark.parametrize("packed", [False, True], ids=["listed", "packed"])
@pytest.mark.parametrize(("dtype", "bits"), [(19, 0xBE00), (14, 0xBFC0)], ids=["half", "bfloat16"])
def test_a_scalar_in_sixteen_bits_keeps_its_value(tracker, dtype, bits, packed):
    event = tfevents.parse("Event", b"")
    event.wall_time, event.step = 1e9, 3
    content = {"content": bits.to_bytes(2, "little")} if packed else {"halves": [bits]}
    event.summary.values.add(tag=b"loss", tensor={"dtype": dtype, **content})
    Path("events.out.tfevents.1").write_bytes(framed(event.SerializeToString()))
    tracker("import", "events.out.tfevents.1")
    assert tracker.rows("SELECT step, key, value FROM metrics") == [(3, "loss", -1.5)]
