"""W&B's `Settings` and `setup`, of which `reinit` and `mode` mean something here."""

from __future__ import annotations

from typing import Any

from tracker.api.config import Config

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
