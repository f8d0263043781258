"""The user's budgets, from the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Callable, NamedTuple

TIME_BUDGET = "TRACKER_TIME_BUDGET"
DISK_BUDGET = "TRACKER_DISK_BUDGET"
SIZE_CAP = "TRACKER_SIZE_CAP"
TIME_INSTRUMENTS = "TRACKER_TIME_INSTRUMENTS"  # set by `tracker doctor`

# Without a kernel, an accelerator's checksums would take a large part of each step.
UNSET, SHARE_WITHOUT_KERNEL = 0.0, 0.01

_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*"


class Settings(NamedTuple):
    """None is no limit."""

    time_share: float | None = UNSET  # of a step, for measuring its parameters
    bytes_a_day: float | None = 50e9  # of all the ranks' logs together
    size_cap: float | None = 100e9  # of the data folder


def read_settings(environment: Mapping[str, str] = os.environ) -> tuple[Settings, list[str]]:
    """The settings, and a sentence for each value that is wrong and so left at its default."""
    readers: list[tuple[str, Callable[[str], float], str]] = [
        (TIME_BUDGET, _share, "a share of the step time such as 2%"),
        (DISK_BUDGET, _size, "a size such as 50GB"),
        (SIZE_CAP, _size, "a size such as 100GB"),
    ]
    values, problems = list(Settings()), []
    for position, (name, read, wanted) in enumerate(readers):
        text = environment.get(name, "").strip().lower()
        if text == "off":
            values[position] = None
        elif text and (value := read(text)):
            values[position] = value
        elif text:
            problems.append(f"{name} is {environment[name]!r}, but must be {wanted}, or off.")
    return Settings(*values), problems


def _share(text: str) -> float:
    match = re.fullmatch(f"{_NUMBER}(%?)", text)
    share = float(match[1]) / (100 if match[2] else 1) if match else 0
    return share if share < 1 else 0


def _size(text: str) -> float:
    match = re.fullmatch(f"{_NUMBER}(?:([kmgt])(i?))?b?", text)
    if not match:
        return 0
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
