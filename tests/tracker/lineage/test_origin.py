"""`tracker checkpoint` and the view `lineage`, on files that real jobs wrote."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def train(record):
    def train(name, arguments, ranks=0):
        return record(JOB, *arguments.split(), name=name, ranks=ranks).folder.id

    return train


@pytest.fixture
def ask(cli, tmp_path):
    def ask(path, code=0):
        return json.loads(cli.here("checkpoint", str(tmp_path / path), "--json", code=code).stdout)

    return ask


def who(answers):
    return [(one["name"], one["step"], one["whole"]) for one in answers]


def lineage(cli):
    query = """SELECT own.name, parse_filename(path), source.name, source_step, matched_by
        FROM lineage JOIN runs own USING (run_id) LEFT JOIN runs source
        ON source.run_id = source_run_id ORDER BY time"""
    rows = json.loads(cli.here("sql", "--format", "json", query).stdout)
    return [tuple(row.values()) for row in rows]


def flip_a_bit(path, tensor):
    content = bytearray(path.read_bytes())
    content[content.index(tensor.numpy().tobytes())] ^= 1
    path.write_bytes(content)


def test_a_file_is_known_by_its_weights(train, ask, tmp_path):
    train("first", "--save {}.pt {}.safetensors")
    train("second", "--seed 1 --save other/{}.pt")
    (tmp_path / "3.pt").rename(tmp_path / "other" / "6.pt")
    (moved,) = ask("other/6.pt")
    assert who([moved]) == [("first", 3, True)] and moved["saved_as"] == str(tmp_path / "3.pt")
    assert moved["findings"] == moved["saved_with"] == []
    assert who(ask("6.safetensors")) == [("first", 6, True)]
    assert who(ask("other")) == [("second", 3, True), ("first", 3, True)]

    state = safetensors.torch.load_file(tmp_path / "6.safetensors")
    state["2.bias"] += 1
    torch.save(state, tmp_path / "edited.pt")
    (edited,) = ask("edited.pt", code=3)
    assert who([edited]) == [(None, None, None)]
    assert (edited["closest"]["step"], len(edited["closest"]["missing"])) == (6, 1)


def test_a_file_that_is_not_whole_says_why(train, ask, tmp_path):
    train("run", "--save {}.pt {}.safetensors halves{}")
    bias = safetensors.torch.load_file(tmp_path / "6.safetensors")["2.bias"].clone()
    for name in ("6.pt", "6.safetensors"):
        flip_a_bit(tmp_path / name, bias)
    (flipped,) = ask("6.pt", code=1)
    assert flipped["problems"] == ["6.pt is damaged: the bytes of 1 tensor have changed."]
    assert flipped["closest"]["missing"] == ["model.2.bias"]
    assert ask("6.safetensors", code=3)[0]["closest"]["missing"] == ["2.bias"]

    (tmp_path / "3.pt").write_bytes((tmp_path / "3.pt").read_bytes()[:-100])
    (cut,) = ask("3.pt", code=1)
    assert (cut["whole"], cut["closest"]["step"]) == (False, 3)

    for step in (3, 6):
        shutil.copytree(tmp_path / f"halves{step}", tmp_path / "output" / str(step))
    assert who(ask("output")) == [("run", 3, True), ("run", 6, True)]
    shutil.move(tmp_path / "halves6", tmp_path / "copy")
    assert who(ask("copy")) == [("run", 6, True)]
    (tmp_path / "copy" / "1.safetensors").unlink()
    assert "1.safetensors" in ask("copy", code=1)[0]["problems"][0]


def test_a_save_that_left_out_trained_weights_is_not_whole(train, ask):
    train("run", "--save headless{}.pt")
    (answer,) = ask("headless6.pt", code=1)
    assert who([answer]) == [("run", 6, False)] and answer["findings"] == []
    assert answer["problems"][0].startswith("incomplete_checkpoint")


def test_findings_and_loads_are_followed_from_run_to_run(train, ask, cli, tmp_path, snapshot):
    base = train("base", "--nan-at 5 --save {}.pt")
    (tmp_path / "6.pt").rename(tmp_path / "moved.pt")
    train("sound", "--load 3.pt --seed 1 --save sound{}.pt")
    train("spoilt", "--load moved.pt --save spoilt{}.pt")
    assert lineage(cli) == [
        ("sound", "3.pt", "base", 3, "weights"),
        ("spoilt", "moved.pt", "base", 6, "weights"),
    ]
    (early,), (sound,), (late,) = ask("3.pt"), ask("sound6.pt"), ask("moved.pt")
    assert early["findings"] == sound["findings"] == []
    assert [load["name"] for load in early["loaded_by"]] == ["sound"]
    assert [(load["source_run_id"], load["source_step"]) for load in sound["started_from"]] == [
        (base, 3)
    ]
    assert [(one["kind"], one["step"]) for one in late["findings"]] == [("non_finite", 5)]

    text = cli.here("checkpoint", str(tmp_path / "moved.pt")).stdout.replace(f"{tmp_path}/", "")
    assert re.sub(r"\([\w-]{6,}\)|\d{4}-[\d :-]+", "_", text) == snapshot
    shown = json.loads(cli.here("show", "base", "--json").stdout)
    assert [load["name"] for load in shown["loaded_by"]] == ["sound", "spoilt"]
    assert "which run base" in cli.here("show", "sound").stdout

    cli.here("delete", "--yes", "base")
    assert [row[2] for row in lineage(cli)] == [None, None]


def test_a_distributed_checkpoint_is_one_whole(train, ask, cli, tmp_path):
    train("sharded", "--save dcp{}", ranks=2)
    (tmp_path / "dcp3").rename(tmp_path / "moved")
    train("resharded", "--load dcp6")
    assert lineage(cli) == [("resharded", "dcp6", "sharded", 6, "path")]
    assert who(ask("moved")) == who(ask("moved/__1_0.distcp")) == [("sharded", 3, True)]
    (tmp_path / "moved" / "__1_0.distcp").unlink()
    assert ask("moved", code=1)[0]["problems"] == ["__1_0.distcp is missing."]
    (tmp_path / "dcp6" / ".metadata").unlink()
    assert "never finished" in ask("dcp6", code=1)[0]["problems"][0]
