"""The base of instruments that hook the calls a script makes to a library."""

from __future__ import annotations

import functools
from typing import Any, Callable

from ...core import Instrument
from ...hooks.like_importlib_bootstrap import surrounded


class Instrument(Instrument):
    def wrap(
        self,
        holder: Any,
        attribute: str,
        after: Callable[..., None] | None = None,
        before: Callable[..., None] | None = None,
    ) -> None:
        """Call `after` with the result and the arguments of each call that succeeds.

        Not `probe.wrap`, which needs torch: these libraries work without it.
        """
        run = functools.partial(self.probe.guard.run, self.name)
        enter, leave = (hook and functools.partial(run, hook) for hook in (before, after))
        setattr(holder, attribute, surrounded(getattr(holder, attribute), enter, leave))
