"""One adapter for each framework that torch's own hooks do not show whole."""

from __future__ import annotations

from .adapter import Adapter

ADAPTERS: tuple[type[Adapter], ...] = ()
