"""Makes "tracker" a name that Hugging Face takes, in `report_to` and `log_with`."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from .api_finder import api_module
from .imports import ImportWatcher

NAME = "tracker"


class _Callback:
    """The Trainer wants a class. The real one is imported only for a job that asks for it."""

    def __new__(cls) -> Any:
        if module := api_module("integrations.transformers"):
            return module.TrackerCallback()
        # The probe records the Trainer's metrics without one.
        return importlib.import_module("transformers.trainer_callback").TrainerCallback()


def _offer_callback(integrations: Any) -> None:
    getattr(integrations, "INTEGRATION_TO_CALLBACK", {}).setdefault(NAME, _Callback)


def _offer_tracker(accelerator: Any) -> None:
    """Accelerate makes a registered class on the main process alone, but every rank records."""
    original = getattr(accelerator, "filter_trackers", None)
    if original is None:
        return

    @functools.wraps(original)
    def filter_trackers(log_with: Any, *args: Any, **kwargs: Any) -> Any:
        asked = log_with if isinstance(log_with, (list, tuple)) else [log_with]
        if NAME in asked:
            log_with = [one for one in asked if one != NAME]
            if module := api_module("integrations.accelerate"):
                log_with.append(module.Tracker())
        return original(log_with, *args, **kwargs)

    accelerator.filter_trackers = filter_trackers


@functools.cache
def offer() -> None:
    """Now, or once the job imports them. A second offer, by another copy, finds nothing to do."""
    imports = ImportWatcher()
    imports.when_imported("transformers.integrations.integration_utils", _offer_callback)
    imports.when_imported("accelerate.accelerator", _offer_tracker)
