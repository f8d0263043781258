"""PyTorch Lightning, under both of its names: metrics, hyperparameters, steps and checkpoints."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

from ..instruments.checkpoints.files import CheckpointFiles
from ..instruments.script.metrics import Metrics
from ..instruments.script.values import entries
from ..models.registry import WRAPPERS
from .adapter import TrainerAdapter


class Lightning(TrainerAdapter):
    name = "lightning"
    modules = ("lightning.pytorch", "pytorch_lightning")

    def attach(self) -> None:
        self._trainer: Callable[[], Any] = lambda: None
        super().attach()

    def hook(self, module: Any) -> None:
        package = module.__name__
        WRAPPERS.update(("_LightningModuleWrapperBase", "_LightningPrecisionModuleWrapperBase"))
        self._rank_zero_only = sys.modules[f"{package}.utilities"].rank_zero_only
        connectors = sys.modules[f"{package}.trainer.connectors.logger_connector.logger_connector"]
        connector = getattr(connectors, "_LoggerConnector", None) or connectors.LoggerConnector
        self.probe.wrap_plain(self, module.Trainer, "_run_stage", self._starting)
        self.probe.wrap_plain(self, connector, "log_metrics", self._logging)
        # It saves into a buffer, so `torch.save` shows no path.
        storage = sys.modules[f"{package}.plugins"].TorchCheckpointIO
        self.probe.wrap(self, storage, "save_checkpoint", after=self._saved)
        # Callbacks and scripts also call loggers themselves. A script's own class is left alone,
        # since Ray pickles it with its methods.
        for logger in list(vars(sys.modules[f"{package}.loggers"]).values()):
            if isinstance(logger, type) and not getattr(logger, "__abstractmethods__", True):
                self.probe.wrap_plain(self, logger, "log_metrics", self._logger_logging)
                self.probe.wrap_plain(self, logger, "log_hyperparams", self._logger_configured)

    def _starting(self, trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)
        if trainer.is_global_zero:
            for source in (trainer.datamodule, trainer.lightning_module):
                if getattr(source, "_log_hyperparams", False):
                    self._configure(source.hparams_initial)

    def _configure(self, settings: Any) -> None:
        found = entries(settings) or {}
        self.describe({key: found[key] for key in found if not key.startswith("_")})

    def steps_done(self) -> int | None:
        trainer = self._trainer()
        return int(trainer.global_step) if trainer is not None and trainer.training else None

    def _logging(self, connector: Any, metrics: Any, step: Any = None) -> None:
        trainer = connector.trainer
        # The learning rate finder hides its trial steps behind a dummy.
        hidden = any(type(logger).__name__ == "DummyLogger" for logger in trainer.loggers)
        if hidden or not metrics or not trainer.is_global_zero:
            return
        values = dict(metrics)
        # Reading a tensor on a device is a wait, which Lightning has only if it has a logger.
        if step is None and (trainer.loggers or getattr(values.get("step"), "is_cpu", True)):
            step = values.pop("step", None)
        if step is None:
            values.setdefault("epoch", trainer.current_epoch)
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
        self.record(values, step)

    def _leads(self) -> bool:
        """Whether this is rank 0 to Lightning, which knows before any process group does."""
        return not getattr(self._rank_zero_only, "rank", 0)

    def _logger_logging(self, logger: Any, metrics: Any, step: Any = None, **_: Any) -> None:
        if self._leads():
            self.record(metrics, step)

    def _logger_configured(self, logger: Any, params: Any = None, *_: Any, **__: Any) -> None:
        if self._leads():
            self._configure(params)
            # TensorBoard's logger makes this up, so that its page of hyperparameters shows.
            self.probe.instrument(Metrics).deduplicate().expect("hp_metric", -1, 0, "")

    def _saved(self, _: None, storage: Any, checkpoint: Any, path: Any, *a: Any, **k: Any) -> None:
        saved = self.probe.instrument(CheckpointFiles).saved
        self.probe.guard.run(CheckpointFiles.name, saved, checkpoint, path, automatic=True)
