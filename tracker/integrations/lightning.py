"""A logger for PyTorch Lightning, under whichever of its two names the script has imported."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tracker.api.session import init_for_logger


def _package() -> str:
    names = ("lightning.pytorch", "pytorch_lightning")
    installed = names[0] if importlib.util.find_spec("lightning") else names[1]
    return next((name for name in names if name in sys.modules), installed)


if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger
    from pytorch_lightning.utilities import rank_zero_only
else:
    Logger = importlib.import_module(f"{_package()}.loggers").Logger
    rank_zero_only = importlib.import_module(f"{_package()}.utilities").rank_zero_only


class TrackerLogger(Logger):
    """`Trainer(logger=TrackerLogger(...))`, with the options of `tracker.init`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        # Now, so that the ranks which Lightning starts from this process join the run.
        self.experiment = init_for_logger(options)

    @property
    def name(self) -> str:
        return self.experiment.project or "tracker"

    @property
    def version(self) -> str:
        return self.experiment.id

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log(metrics, step=step)

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.experiment.config.update(params)
