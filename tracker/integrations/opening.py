"""Gives a framework's logger its run."""

from typing import Any

from tracker.api.run import Run
from tracker.api.session import init


def open_run(options: dict[str, Any]) -> Run:
    """With no options, a run that the script has started is taken as it is."""
    return init(**options) if options else init(reinit="return_previous")
