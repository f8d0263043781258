"""A tracker for Accelerate."""

from __future__ import annotations

from typing import Any

from accelerate.tracking import GeneralTracker

from tracker.api.media import Image
from tracker.api.recording import own_rank
from tracker.api.run import Run
from tracker.api.session import init_for_logger
from tracker.api.table import Table


class Tracker(GeneralTracker):
    """`Accelerator(log_with="tracker")`, or `log_with=Tracker(...)` with the options of `init`."""

    name = "tracker"
    requires_logging_directory = False

    def __init__(self, **options: Any) -> None:
        # Now, and not in `start`, which only the main process reaches: every rank must record.
        self.tracker: Run = init_for_logger(options)
        super().__init__()

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.tracker.config.update(values)

    def log(self, values: dict[str, Any], step: int | None = None, **options: Any) -> None:
        self.tracker.log(values, step=step, commit=options.get("commit"))

    def log_images(self, values: dict[str, Any], step: int | None = None, **options: Any) -> None:
        images = {key: list(map(Image, sources)) for key, sources in values.items()}
        self.log(images, step, **options)

    def log_table(
        self,
        table_name: str,
        columns: Any = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
        **options: Any,
    ) -> None:
        table = Table(columns=columns, data=data, dataframe=dataframe)
        self.log({table_name: table}, step, **options)

    def finish(self) -> None:
        """Only the main process is told, so ranks stay in their run until they exit."""
        if own_rank() is None:
            self.tracker.finish()
