"""A script written for W&B runs with only its import changed."""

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
