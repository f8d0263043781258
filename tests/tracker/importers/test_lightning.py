import argparse
import math
from pathlib import Path

import pytest

LOSSES = [2.345, 1 / 3, 1e-12, 1234.0, math.nan, math.inf, -math.inf]


@pytest.fixture
def loggers():
    from pytorch_lightning import loggers

    return loggers


def test_the_csv_logger_imports_with_every_value_equal_as_it_grows(tracker, loggers):
    logger = loggers.CSVLogger(".")
    logger.log_hyperparams(argparse.Namespace(lr=1e-05, layers=[64, 32], name="résumé"))
    for step, loss in enumerate(LOSSES):
        logger.log_metrics({"train_loss": loss}, step)
    logger.save()
    tracker("import", "lightning_logs")
    # A new key makes Lightning write the whole file again, under another header.
    logger.log_metrics({"epoch": 0, "val/accuracy": 0.875}, 6)
    logger.save()

    assert [(run["new"], run["changed"]) for run in tracker.imports("lightning_logs")] == [
        (False, True)
    ]
    assert [run["changed"] for run in tracker.imports(logger.experiment.metrics_file_path)] == [
        False
    ]
    assert tracker.metrics() == [
        ("version_0", "epoch", 6, "0.0"),
        *(("version_0", "train_loss", step, repr(loss)) for step, loss in enumerate(LOSSES)),
        ("version_0", "val/accuracy", 6, "0.875"),
    ]
    assert tracker.configs() == {"version_0": {"lr": 1e-05, "layers": [64, 32], "name": "résumé"}}


def test_the_tensorboard_logger_gives_a_run_for_each_version(tracker, loggers):
    for depth in (2, 4):
        logger = loggers.TensorBoardLogger(".", default_hp_metric=False)
        logger.log_hyperparams({"depth": depth})
        logger.log_metrics({"loss": 1 / depth}, 10)
        logger.finalize("success")
    tracker("import", "lightning_logs")
    assert tracker.metrics() == [
        ("version_0", "loss", 10, "0.5"),
        ("version_1", "loss", 10, "0.25"),
    ]
    assert tracker.configs() == {"version_0": {"depth": 2}, "version_1": {"depth": 4}}


def import_with(tracker, hparams):
    Path("metrics.csv").write_text("step,loss\n1,0.5\n")
    Path("hparams.yaml").write_text(hparams)
    return tracker("import", "metrics.csv").stderr


def test_python_objects_in_the_hyperparameters_are_read_as_data_and_never_built(tracker):
    import_with(tracker, "size: !!python/tuple [3, 4]\nout: !!python/object/apply:os.mkdir [made]")
    assert tracker.configs() == {"here": {"size": [3, 4], "out": ["made"]}}
    assert not Path("made").exists()


@pytest.mark.parametrize("hparams", ["lr: [0.1", "- 1", "a: &a [*a]"])
def test_unreadable_hyperparameters_cost_only_the_config(tracker, hparams):
    assert "hparams.yaml" in import_with(tracker, hparams)
    assert tracker.metrics() == [("here", "loss", 1, "0.5")]
