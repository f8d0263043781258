"""Which saves are checkpoints, and under which names they end up."""

from pathlib import Path

from tests.support.scripts import TRAINING

RENAMES = """
import os, pathlib, pickle, shutil, subprocess, tempfile
from os import replace

def save(path):
    train_step()
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    torch.save(model.state_dict(), path)

save("draft"), os.replace("draft", "1.pt")
save("draft"), pathlib.Path("draft").rename("2.pt")
save("draft"), replace("draft", "3.pt")
save("draft/model.pt"), os.rename("draft", "4")
save("draft/model.pt"), subprocess.run(["mv", "draft", "5"])
save(far := tempfile.mkdtemp(dir="/dev/shm") + "/6.pt"), shutil.move(far, ".")
os.rmdir(os.path.dirname(far))
save("last.pt"), os.rename("last.pt", "7.pt")
save("last.pt")
save("deleted.pt"), os.remove("deleted.pt"), open("other", "w").close()

class Files:
    rename = os.rename

assert pickle.loads(pickle.dumps(os.replace)) is os.replace
save("draft"), Files().rename("draft", "10.pt")
os.kill(os.getpid(), 9)
"""

CONTENTS = """
import argparse

class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(3, 4))
        self.register_buffer("count", torch.tensor(0))

table = Table()
train_step()
extras = {"options": argparse.Namespace(lr=1), "seed": torch.get_rng_state(), "losses": [0.0] * 99}
saves = {
    "no_tensor": torch.nn.Module().state_dict(),
    "filtered": {},
    "other_names": {"model": table.state_dict(), **extras},
    "copied": dict(table.state_dict()),
    "hidden": {"model": model.state_dict(), "more": [0] * 8 + [torch.ones(2, 2)]},
    "samples": {"x": torch.ones(3, 4), "table": torch.ones(9)},
    "numbers": {"epoch": 3},
}
for name, value in saves.items():
    torch.save(value, name)
"""


def test_a_checkpoint_is_listed_under_the_name_that_it_was_moved_to(scripts, record, cli):
    record(scripts.write(TRAINING, RENAMES), until=lambda run: False)

    rows = cli.sql("SELECT step, path FROM checkpoints ORDER BY step")
    assert [(row["step"], str(Path(row["path"]).relative_to(cli.cwd))) for row in rows] == list(
        enumerate(
            [
                *("1.pt", "2.pt", "3.pt", "4/model.pt", "5/model.pt", "6.pt", "7.pt", "last.pt"),
                *("deleted.pt", "10.pt"),
            ],
            1,
        )
    )


def test_a_model_is_told_from_data_whatever_its_names(scripts, record):
    saves = record(scripts.write(TRAINING, CONTENTS)).events("saved")

    assert {
        Path(save.path).name: ([tensor.key for tensor in save.tensors], save.unread)
        for save in saves
    } == {
        "no_tensor": ([], False),
        "filtered": ([], False),
        "other_names": (["model.table"], False),
        "copied": (["table"], False),
        "hidden": (["model.weight", "model.bias"], True),
    }


SAFETENSORS = """
import safetensors
from safetensors.torch import load_file, save_file

train_step()
save_file(model.state_dict(), "model.safetensors")
load_file("model.safetensors")
for key in ("weight", "bias"):
    with safetensors.safe_open("model.safetensors", framework="pt") as file:
        assert isinstance(file, safetensors.safe_open)
        assert torch.equal(file.get_slice(key)[:], model.state_dict()[key])
"""


def test_a_safetensors_file_has_the_same_digests_however_it_is_read(scripts, record):
    recorded = record(scripts.write(TRAINING, SAFETENSORS))

    (saved,), loads = recorded.events("saved"), recorded.events("loaded")
    assert [(load.opened, load.unread) for load in loads] == [(False, False), (True, False)]
    assert all(sorted(load.tensors) == sorted(saved.tensors) for load in loads)


OPENED_AT_EVERY_STEP = """
from safetensors import safe_open
from safetensors.torch import save_file

save_file({"latents": torch.ones(64)}, "data.safetensors")
save_file({"weight": torch.ones(1 << 22), "bias": torch.ones(4)}, "model.safetensors")
for _ in range(6):
    safe_open("data.safetensors", framework="pt"), safe_open("model.safetensors", framework="pt")
    train_step()
"""


def test_ever_less_is_read_of_opened_weights_and_nothing_of_data(scripts, record):
    loads = record(scripts.write(TRAINING, OPENED_AT_EVERY_STEP)).events("loaded")

    assert {Path(load.path).name for load in loads} == {"model.safetensors"}
    assert [len(load.tensors) for load in loads] == [2, 2, 2, 1, 1, 1]
