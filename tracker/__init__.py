"""An experiment tracker for distributed training: which rank, which step, which parameter, why.

Importing this package imports neither torch nor duckdb; each name loads its module on first use.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "assert_equivalent": "tracker.compare",
    "sql": "tracker.store",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracker' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
