"""Lets a loop whose update tracker cannot see mark its own steps."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from tracker.api.recording import enclosing_run, installed_probe, instrument_of
from tracker.api.warning import warn_once


class Watcher:
    """Made by `tracker.watch`."""

    def __init__(self, models: Any, optimizer: Any) -> None:
        self.models = list(models) if isinstance(models, (list, tuple)) else [models]
        self.optimizer = optimizer

    @contextlib.contextmanager
    def step(
        self,
        *,
        loss: Any = None,
        grad_norm: Any = None,
        lr: Any = None,
        overflow: Any = None,
        scale: Any = None,
    ) -> Iterator[None]:
        """Surround one update, applied or skipped. The values are numbers or scalar tensors."""
        folder = enclosing_run()
        if folder is None:
            warn_once("watch", "steps are not recorded without `tracker run` or `tracker.init`.")
        elif not all(hasattr(model, "parameters") for model in self.models):
            warn_once("watch", "watch takes a torch module or a list of them; no step is marked.")
            folder = None
        if folder is None:
            yield
            return
        from tracker.runners.probe.adapters.watched import Watched  # slow, and seldom needed

        probe = installed_probe(folder)
        watched = instrument_of(probe, Watched)
        begin = functools.partial(watched.begin_step, loss=loss, lr=lr, scale=scale)
        probe.guard.run(watched.name, begin, self, grad_norm=grad_norm, overflow=overflow)
        yield
        probe.guard.run(watched.name, watched.end, self)


def watch(models: Any = None, optimizer: Any = None, *args: Any, **options: Any) -> Watcher:
    """Nothing changes until the result's `step` is used. W&B's further arguments are ignored."""
    return Watcher(models, optimizer)
