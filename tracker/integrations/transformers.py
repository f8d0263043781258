"""A callback for Hugging Face's Trainer."""

from typing import Any

from transformers import TrainerCallback

from tracker.api.session import init_for_logger


class TrackerCallback(TrainerCallback):
    """`Trainer(callbacks=[TrackerCallback(...)])`, with the options of `tracker.init`.

    It only starts the run. The probe then records the Trainer as it does under `tracker run`.
    """

    def __init__(self, **options: Any) -> None:
        self.run = init_for_logger(options)
