"""A tracker for Accelerate."""

from typing import Any

from accelerate.tracking import GeneralTracker

from tracker.api.run import Run
from tracker.api.session import init_for_logger


class Tracker(GeneralTracker):
    """`Accelerator(log_with=Tracker(...))`, with the options of `tracker.init`."""

    name = "tracker"
    requires_logging_directory = False

    def __init__(self, **options: Any) -> None:
        # Now, and not in `start`, which only the main process reaches: every rank must record.
        self.tracker: Run = init_for_logger(options)
        super().__init__()

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.tracker.config.update(values)

    def log(self, values: dict[str, Any], step: int | None = None, **options: Any) -> None:
        self.tracker.log(values, step=step)
