"""A callback for Hugging Face's Trainer."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from tracker.api.session import init_for_logger
from tracker.integrations.trl import redirect_trl


class TrackerCallback(TrainerCallback):
    """What `report_to="tracker"` stands for. By itself, it takes the options of `tracker.init`.

    It starts the run. The probe then records the Trainer as it does under `tracker run`.
    """

    def __init__(self, **options: Any) -> None:
        self.run = init_for_logger(options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        redirect_trl(state)

    on_prediction_step = on_train_begin  # `evaluate` may come with no `train`
