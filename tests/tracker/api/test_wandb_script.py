"""A script written for W&B runs with only its import changed."""

import json
import sys

import pytest

SCRIPT = """
import argparse, os
import numpy as np
import tracker as wandb

def report(run: wandb.sdk.wandb_run.Run) -> None:
    wandb.termlog(f"{run.project_name()}/{run.name} offline={run.offline} {run.get_project_url()}")

os.environ.update(WANDB_PROJECT="digits", WANDB_NAME="unused", WANDB_TAGS="a, b")
wandb.login()
run = wandb.init(name="first", entity="team", config=argparse.Namespace(lr=0.1))
report(run)
try:
    for epoch in range(2):
        wandb.log({"loss": np.float32(wandb.config.lr * 5), "epoch": epoch})
    raise KeyError
except (wandb.errors.CommError, wandb.Error):
    raise
except KeyError:
    wandb.config = {"epochs": 2}
wandb.finish()

wandb.init(name="second", config={"lr": 0.2})
assert wandb.config.as_dict() == {"lr": 0.2}
"""


def test_an_ordinary_script_runs_and_is_recorded(scripts):
    done = scripts.python(SCRIPT)
    first, second = scripts.runs
    told = first.description
    assert (told.name, told.project, told.tags) == ("first", "digits", ["a", "b"])
    assert told.config == {"lr": 0.1, "epochs": 2}
    assert first.metrics == [(n, {"loss": 0.5, "epoch": n}) for n in range(2)]
    assert second.description.config == {"lr": 0.2}
    assert "digits/first offline=True None" in done.stderr
    assert "not supported" not in done.stderr


CALLS = """
import json, sys
from absl import flags
wandb = __import__(sys.argv[1])
flags.DEFINE_integer("width", 8, "")
flags.FLAGS(["train.py", "--width=16"])
with open("config-defaults.yaml", "w") as file:
    file.write("wandb_version: 1\\nepochs: {value: 7, desc: d}\\nlr: {value: 1}")

run = wandb.init("team", "vision", None, "exp 1", "named", config={"--lr": 0.5})
run.define_metric("loss", summary="min")
run.define_metric("score", None, None, None, "max,mean")
for value in (3, 1, 2):
    run.log(data={"loss": value, "score": value, "eval": {"top": {"one": value}}})
run.config.update(d={"depth": 4}, allow_val_change=True)
run.config.setdefaults(d={"depth": 5, "heads": 2})
run.config.update(flags.FLAGS)
run.summary.update(d={"verdict": "good"})
summary = run.summary
print(json.dumps([
    [run.entity, run.project, run.id, run.name],
    [run.config[key] for key in ("epochs", "lr", "depth", "heads", "width")],
    [summary["loss"]["min"], summary["score"]["max"], summary["eval"]["top"]["one"]],
    [summary["_step"], summary.get("verdict"), "eval" in summary, summary.get("absent")],
]))
run.finish()
"""


@pytest.mark.parametrize("library", ["wandb", "tracker"])
def test_calls_give_what_they_give_with_the_real_client(scripts, library):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    done = scripts.start([sys.executable, scripts.write(CALLS), library], env=offline)
    assert json.loads(done.stdout) == [
        ["team", "vision", "exp 1", "named"],
        [7, 0.5, 4, 2, 16],
        [1, 3, 2],
        [2, "good", True, None],
    ]
    if library == "tracker":
        told = scripts.run.description
        assert {"epochs": 7, "lr": 0.5, "depth": 4}.items() <= told.config.items()
        assert not {"d", "wandb_version"} & told.config.keys()
        scripts.python("import tracker; assert tracker.init(id='exp 1', resume='must').step == 3")
