import json
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.scripts import Logged
from tests.support.wandb_client import QUIET, offline_environment
from tracker.runners.probe.events import MetricsEvent

WANDB_SCRIPT = """
config = {"lr": 0.1, "api_key": "x"}
run = wandb.init(project="p", name="n", tags=["t"], config=config, settings=quiet)
wandb.config.depth = 2
run.config.update({"width": 3})
wandb.log({"loss": 2.0, "eval": {"acc": 0.5}, "histogram": wandb.Histogram([1, 2])})
run.log({"loss": 1.5}, commit=False)
wandb.log(data={"loss": float("nan")}, step=7)
wandb.log({"loss": 1.0})
run.summary["best"] = 0.25
assert run.summary["eval"]["acc"] == 0.5 and run.config.api_key == "x"
wandb.finish()
"""


@pytest.fixture
def offline(tmp_path):
    with offline_environment(tmp_path) as environment:
        yield environment


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_the_wandb_client_is_recorded_and_still_served(scripts, cli, offline, tmp_path, mode):
    command = ["run", "--", sys.executable, scripts.write(QUIET, WANDB_SCRIPT)]
    done = cli(*command, env=offline | {"WANDB_MODE": mode})
    run, told = scripts.run, scripts.run.description
    assert "instrument failed" not in done.stderr
    assert run.metrics == [
        (0, {"loss": 2.0, "eval.acc": 0.5}),
        (1, {"loss": 1.5}),
        (7, {"loss": pytest.approx(float("nan"), nan_ok=True)}),
        (7, {"loss": 1.0}),
    ]
    assert {(e.source, rank) for rank, e in run.ranked(MetricsEvent)} == {("wandb", 0)}
    assert (told.name, told.project, told.tags) == ("n", "p", ["t"])
    assert told.config == {"lr": 0.1, "api_key": "***", "depth": 2, "width": 3}
    if mode == "offline":
        assert told.summary == {"loss": 1.0, "eval.acc": 0.5, "best": 0.25}
        (own_file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert b"histogram" in own_file.read_bytes()


CALLS = """
import json, sys
from absl import flags
flags.DEFINE_integer("width", 8, "")
flags.FLAGS(["train.py", "--width=16"])
with open("config-defaults.yaml", "w") as file:
    file.write("wandb_version: 1\\nepochs: {value: 7, desc: d}\\nlr: {value: 1}")

run = wandb.init("team", "vision", None, "exp 1", "named", config={"--lr": 0.5}, settings=quiet)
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
with wandb.init(name="next", config={"lr": 2}, settings=quiet) as run:
    run.log({"loss": 9})
"""


@pytest.mark.parametrize("library", ["wandb", "tracker"])
def test_calls_give_the_same_with_the_real_client_and_with_tracker(scripts, cli, offline, library):
    script = scripts.write(QUIET.replace("import wandb", f"import {library} as wandb"), CALLS)
    done = cli("run", "--", sys.executable, script, env=offline | {"WANDB_MODE": "offline"})
    assert json.loads(done.stdout) == [
        ["team", "vision", "exp 1" if library == "wandb" else scripts.runs[0].folder.id, "named"],
        [7, 0.5, 4, 2, 16],
        [1, 3, 2],
        [2, "good", True, None],
    ]
    first, second = (run.description for run in scripts.runs)
    assert {"epochs": 7, "lr": 0.5, "depth": 4, "width": 16}.items() <= first.config.items()
    assert not {"d", "wandb_version"} & first.config.keys()
    assert {"loss": 1, "score.max": 3, "verdict": "good"}.items() <= first.summary.items()
    assert (second.name, second.config["lr"], second.summary) == ("next", 2, {"loss": 9})


@pytest.mark.parametrize("library", ["torch.utils.tensorboard", "tensorboardX"])
def test_tensorboard_scalars_are_recorded_and_still_written(scripts, record, tmp_path, library):
    script = scripts.write(f"""
        import numpy as np, torch
        from {library} import SummaryWriter
        with SummaryWriter("board") as writer:
            writer.add_scalar("loss", torch.tensor(2.0), 1)
            writer.add_scalar(tag="loss", scalar_value=np.float32(0.5), global_step=np.int64(2))
            writer.add_scalars("acc", dict(train=0.75, test=0.25), 3)
            writer.add_text("note", "only for TensorBoard")
            writer.add_hparams(dict(lr=0.1), dict(best=1.0))
    """)
    run = Logged(record(script).folder)
    assert run.metrics == [
        (1, {"loss": 2.0}),
        (2, {"loss": 0.5}),
        (3, {"acc/train": 0.75, "acc/test": 0.25}),
        (0, {"best": 1.0}),
    ]
    assert {(e.source, rank) for rank, e in run.ranked(MetricsEvent)} == {("tensorboard", 0)}
    assert run.description.config == {"lr": 0.1}
    written = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("loss")
    assert [(scalar.step, scalar.value) for scalar in written] == [(1, 2.0), (2, 0.5)]


def test_an_option_that_the_wandb_client_excludes_is_not_taken_from_argparse(scripts, cli, offline):
    script = scripts.write(
        QUIET,
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.set_defaults(lr=0.1, patient="made up")
        wandb.init(config=parser.parse_args(), config_exclude_keys=["patient"], settings=quiet)
        wandb.finish()
        """,
    )
    cli("run", "--", sys.executable, script, env=offline | {"WANDB_MODE": "offline"})
    assert scripts.run.description.config == {"lr": 0.1}
