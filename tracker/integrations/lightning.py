"""A logger for PyTorch Lightning, under whichever of its two names the script has imported."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tracker.api.clips import Audio, Video
from tracker.api.media import Image
from tracker.api.run import Run
from tracker.api.session import init_for_logger
from tracker.api.table import Table
from tracker.api.unsupported import Unsupported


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
    """Takes the arguments of Lightning's `WandbLogger`, and the options of `tracker.init`."""

    def __init__(
        self,
        name: str | None = None,
        save_dir: Any = None,
        version: str | None = None,
        offline: bool = False,
        dir: Any = None,
        id: str | None = None,
        anonymous: bool | None = None,
        project: str | None = None,
        log_model: bool | str = False,
        experiment: Run | None = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        given = {"name": name, "id": version or id, "project": project}
        options.update((key, value) for key, value in given.items() if value is not None)
        # Now, so that the ranks which Lightning starts from this process join the run.
        self.experiment = experiment or init_for_logger(options)
        self._save_dir = os.fspath(save_dir or dir) if save_dir or dir else None
        self._log_model, self._prefix = log_model, f"{prefix}-" if prefix else ""
        self._checkpoints: dict[str, list[str]] = {}  # by callback: the files that it keeps
        self._saved: dict[str, int] = {}  # when each was last changed

    @property
    def name(self) -> str:
        return self.experiment.project or "tracker"

    @property
    def version(self) -> str:
        return self.experiment.id

    @property
    def save_dir(self) -> str | None:
        return self._save_dir

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.experiment.log({f"{self._prefix}{key}": one for key, one in metrics.items()}, step)

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.experiment.config.update(params)

    @rank_zero_only
    def log_table(
        self,
        key: str,
        columns: Any = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        self.log_metrics({key: Table(columns=columns, data=data, dataframe=dataframe)}, step)

    log_text = log_table

    def log_image(self, key: str, images: list[Any], step: int | None = None, **each: Any) -> None:
        """Each further argument, such as `caption`, is a list with an entry for each image."""
        self._log_each(Image, key, images, step, each)

    def log_audio(self, key: str, audios: list[Any], step: int | None = None, **each: Any) -> None:
        self._log_each(Audio, key, audios, step, each)

    def log_video(self, key: str, videos: list[Any], step: int | None = None, **each: Any) -> None:
        self._log_each(Video, key, videos, step, each)

    @rank_zero_only
    def _log_each(
        self, kind: type, key: str, sources: list[Any], step: int | None, each: dict[str, Any]
    ) -> None:
        for name, values in each.items():
            if len(values) != len(sources):
                raise ValueError(f"{name} has {len(values)} entries, and {key} {len(sources)}")
        media = [
            kind(source, **{name: values[index] for name, values in each.items()})
            for index, source in enumerate(sources)
        ]
        self.log_metrics({key: media}, step)

    def watch(
        self, model: Any, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        self.experiment.watch(model, log=log, log_freq=log_freq)

    use_artifact, download_artifact = Unsupported("use_artifact"), Unsupported("download_artifact")

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        kept = checkpoint_callback
        paths = [*kept.best_k_models, kept.best_model_path, kept.last_model_path]
        self._checkpoints[kept.state_key] = paths
        if self._log_model == "all" or (self._log_model and kept.save_top_k == -1):
            self._save_checkpoints()

    def finalize(self, status: str) -> None:
        if self._log_model and status == "success":
            self._save_checkpoints()

    @rank_zero_only
    def _save_checkpoints(self) -> None:
        for paths in self._checkpoints.values():
            for path in filter(os.path.isfile, paths):
                if self._saved.get(path) != (changed := os.stat(path).st_mtime_ns):
                    self._saved[path] = changed
                    self.experiment.save(os.path.abspath(path), policy="now", glob=False)
