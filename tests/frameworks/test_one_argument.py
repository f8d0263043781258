"""Scripts written for W&B's loggers, in which only the logger's name has changed."""

import pandas as pd
import pytest

from tests.frameworks.case import JOBS
from tests.support.command_line import ROOT
from tests.support.environments import environment
from tests.support.scripts import warnings
from tracker.runners.probe.events import FileEvent, MediaEvent, StepEvent

LIGHTNING = """
import torch, pytorch_lightning as pl
import tracker as wandb
from tracker.integrations.lightning import TrackerLogger as WandbLogger

class Model(pl.LightningModule):
    def __init__(self, width=2):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1)

    def training_step(self, batch):
        self.log("train/loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

logger, model = WandbLogger("named", "saves", project="demo", log_model=True), Model()
logger.experiment.config["more"] = 1
logger.watch(model, log="all", log_freq=2)
trainer = pl.Trainer(logger=logger, max_epochs=2, log_every_n_steps=1, accelerator="cpu")
trainer.fit(model, torch.ones(2, 3, 2))
logger.experiment.unwatch(model)
logger.log_image("images", [torch.ones(3, 4, 4), torch.zeros(3, 4, 4)], caption=["on", "off"])
logger.log_text("texts", columns=["in", "out"], data=[["a", "b"]], step=9)
logger.log_table("table", columns=["picture"], data=[[wandb.Image(torch.eye(4))]])
logger.log_audio("sounds", [torch.zeros(80)], sample_rate=[8000])
logger.log_video("clips", [torch.zeros(2, 3, 4, 4, dtype=torch.uint8)], fps=[2])
"""
HUGGING_FACE = """
import torch
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
"""
TRAINS = """
settings = TrainingArguments("out", max_steps=2, logging_steps=1, report_to=["tracker"],
                             use_cpu=True, run_name="trainer", save_strategy="no")
Trainer(Model(2, 1), settings, train_dataset=[{"x": torch.ones(2)}] * 16).train()
"""
ACCELERATES = """
accelerator = Accelerator(log_with="tracker")
accelerator.init_trackers("demo", {"lr": 1}, init_kwargs={"wandb": {"name": "loop"}})
accelerator.log({"loss": 0.5}, step=3)
accelerator.get_tracker("tracker").log_table("rows", columns=["a"], data=[[1]], step=3)
accelerator.end_training()
"""


def test_lightnings_logger_takes_the_calls_of_wandbs(scripts, record):
    recorded = record(scripts.write(LIGHTNING), probe=False)
    run = scripts.run
    told, media = run.description, {event.key: event for event in run.events(MediaEvent)}
    assert (told.name, told.project, told.config) == ("named", "demo", {"more": 1, "width": 2})
    assert [step for step, values in run.metrics if "train/loss" in values] == [0, 1, 2, 3]
    assert [media[f"images.{n}"].caption for n in (0, 1)] == ["on", "off"]
    assert (media["texts"].step, media["texts"].rows) == (9, [["a", "b"]])
    assert media["table"].rows[0][0]["_type"] == "image"
    assert (media["sounds.0"].kind, media["clips.0"].kind) == ("audio", "video")
    assert any("layer.weight" in key for key in media)
    (checkpoint,) = (scripts.data.path.parent / "saves" / "demo").glob("*/checkpoints/*")
    (saved,) = run.events(FileEvent)
    assert (run.folder.path / saved.file).read_bytes() == checkpoint.read_bytes()
    assert "not supported" not in recorded.outputs[0]


def check_trainer(run):
    assert run.description.name == "trainer"
    assert [step for step, values in run.metrics if "loss" in values] == [1, 2]
    assert [event.step for event in run.events(StepEvent)] == [1, 2]


def check_loop(run):
    told = run.description
    assert (told.name, told.project, told.config) == ("loop", "demo", {"lr": 1})
    assert run.metrics == [(3, {"loss": 0.5})]
    assert [(event.step, event.rows) for event in run.events(MediaEvent)] == [(3, [[1]])]


@pytest.mark.heavy
@pytest.mark.parametrize("is_first", [True, False])
def test_hugging_face_knows_the_name_once_tracker_is_imported(scripts, is_first):
    imports = ["import tracker", HUGGING_FACE][:: 1 if is_first else -1]
    script = scripts.write(*imports, ACCELERATES, TRAINS)
    done = scripts.start([environment("trainers").python, script], env={"PYTHONPATH": str(ROOT)})
    loop, trainer = scripts.runs
    check_loop(loop), check_trainer(trainer)
    assert warnings(done) == []


@pytest.mark.heavy
@pytest.mark.parametrize("has_own", [False, True], ids=["no import", "a module of that name"])
def test_under_tracker_run_it_needs_no_import(cli, scripts, tmp_path, has_own):
    trainers, source = environment("trainers"), ACCELERATES
    if has_own:
        (tmp_path / "vision").mkdir()
        (tmp_path / "vision" / "tracker.py").write_text("raise RuntimeError")
        source = "import sys; sys.path.append('vision'); Accelerator(log_with='tracker')" + TRAINS
    cli("run", "--", trainers.python, scripts.write(HUGGING_FACE, source), env=trainers.variables)
    (check_trainer if has_own else check_loop)(scripts.run)


@pytest.mark.heavy
def test_trls_completions_arrive_as_tables(cli, scripts, tmp_path):
    peft = environment("peft")
    scripts.start([peft.python, JOBS / "trl_base.py", tmp_path])
    job = [peft.python, JOBS / "trl_completions.py", tmp_path / "dense"]
    cli("run", "--", *job, "--report_to", "tracker", env=peft.variables)
    tables = [e for e in scripts.run.events(MediaEvent) if e.key == "completions"]
    shapes = [(table.step, len(table.columns)) for table in tables]
    assert shapes == [(1, 5), (2, 3), (2, 5), (2, 5)]  # the Trainer logs once more as it ends
    for table in (tables[0], tables[2]):
        own = pd.read_parquet(tmp_path / f"out/completions/completions_{table.step:05}.parquet")
        assert (table.columns, table.rows) == (list(own.columns), own.to_numpy().tolist())
    assert [row[1] for row in tables[1].rows] == ["w2 w3", "w4 w5"]
    logged = {key for _, values in scripts.run.metrics for key in values}
    assert {"reward", "profiling/Time taken: GRPOTrainer.compute_loss"} <= logged
