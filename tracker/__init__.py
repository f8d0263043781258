"""An experiment tracker for distributed training: which rank, which step, which parameter, why.

Importing this package imports none of torch, numpy and duckdb; each name loads its module on
first use.
"""

import importlib
from typing import Any

from tracker.runners.probe.hooks import report_to as _report_to

__version__ = "0.1.0"

_NAMES = {
    "tracker.runners.probe.instruments.script.alerts": ("AlertLevel",),
    "tracker.api.clips": ("Audio", "Video"),
    "tracker.api.config": ("Config",),
    "tracker.api.figures": ("Plotly",),
    "tracker.api.media": ("Histogram", "Html", "Image", "Text"),
    "tracker.api.run": ("Run",),
    "tracker.api.session": (
        *("init", "log", "finish", "define_metric", "alert", "save", "restore"),
        *("run", "config", "summary"),
    ),
    "tracker.api.settings": ("Settings", "setup"),
    "tracker.api.table": ("Table",),
    "tracker.api.wandb_aliases": (
        *("Error", "errors", "data_types", "plot", "sdk", "wandb_sdk", "wandb_run"),
        *("join", "login", "util", "termlog", "termwarn", "termerror"),
    ),
    "tracker.api.watch": ("watch", "unwatch"),
    "tracker.reading": ("Api",),
    "tracker.testing": ("assert_equivalent",),
    "tracker.store": ("sql",),
}
_CHANGING = ("run", "config", "summary")  # with each `init` and `finish`

_report_to.offer()


def __getattr__(name: str) -> Any:
    home = next((home for home, names in _NAMES.items() if name in names), None)
    if home is None:
        return importlib.import_module("tracker.api.unsupported").module_attribute(name)
    value = getattr(importlib.import_module(home), name)
    if name not in _CHANGING:
        globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *(name for names in _NAMES.values() for name in names)})
