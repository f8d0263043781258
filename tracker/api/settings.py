"""The options of `init`, from its arguments, W&B's `Settings` and `setup`, and the environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

from tracker.api.config import Config
from tracker.errors import UsageError
from tracker.runners.probe.events import UpdateEvent

_REINIT_MODES = ("default", "return_previous", "finish_previous", "create_new")
_defaults: dict[str, Any] = {}


class Settings(Config):
    def __init__(self, **settings: Any) -> None:
        super().__init__(settings.items())


def setup(settings: Any = None) -> None:
    """Gives the defaults of each later `init`."""
    _defaults.update(settings or {})


def setting(name: str, given: Any, settings: Any) -> Any:
    """As `init` was given it, or else its `settings`, or else `setup`."""
    own = settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)
    return next((one for one in (given, own) if one is not None), _defaults.get(name))


def reinit_mode(given: object) -> str:
    if given in (None, "default"):
        return "finish_previous" if "ipykernel" in sys.modules else "default"
    if not isinstance(given, str):
        return "finish_previous" if given else "return_previous"
    if given not in _REINIT_MODES:
        raise UsageError(f"reinit={given!r} is none of {', '.join(_REINIT_MODES)}.")
    return given


def described(name: Any, project: Any, group: Any, notes: Any, tags: Any) -> UpdateEvent:
    if tags is None:
        tags = filter(None, map(str.strip, os.environ.get("WANDB_TAGS", "").split(",")))
    return UpdateEvent(
        name=_text(name, "WANDB_NAME"),
        project=_text(project, "WANDB_PROJECT"),
        group=_text(group, "WANDB_RUN_GROUP"),
        notes=_text(notes, "WANDB_NOTES"),
        add_tags=tag_tuple(tags),
    )


def _text(given: object, variable: str) -> str | None:
    return os.environ.get(variable) or None if given in (None, "") else str(given)


def tag_tuple(tags: Any) -> tuple[str, ...]:
    many = isinstance(tags, Iterable) and not isinstance(tags, str)
    return () if tags is None else tuple(dict.fromkeys(map(str, tags if many else [tags])))
