"""Histograms of a model, and a way for a loop whose update tracker cannot see to mark it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from tracker.api.recording import enclosing_run, installed_probe, instrument_of, main_probe
from tracker.api.warning import warn_once
from tracker.runners.probe.instruments.script.histograms import Histograms
from tracker.runners.probe.instruments.script.metrics import Metrics
from tracker.runners.probe.instruments.script.values import whole_number

_KINDS = {
    "gradients": ("gradients",),
    "parameters": ("parameters",),
    "all": ("gradients", "parameters"),
}


class Watcher:
    """Made by `tracker.watch`."""

    def __init__(self, models: Any, optimizer: Any) -> None:
        self.models = _listed(models)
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


def watch(
    models: Any = None,
    optimizer: Any = None,
    log: str | None = "gradients",
    log_freq: int = 1000,
    idx: int | None = None,
    *args: Any,
    **options: Any,
) -> Watcher:
    """Log histograms of "gradients", "parameters" or "all" at every `log_freq`th backward pass.

    The result's `step` marks an update that tracker cannot see. W&B's `criterion`, which may stand
    in the place of `optimizer`, and its `log_graph` are ignored.
    """
    watcher, run = Watcher(models, optimizer), options.get("run") or _open_run()
    modules = [model for model in watcher.models if hasattr(model, "named_parameters")]
    if log is None or not modules or getattr(run, "disabled", False):
        return watcher
    if not isinstance(log, str) or log not in _KINDS:
        problem = f"log is {log!r}, but must be 'gradients', 'parameters', 'all' or None"
    elif (every := whole_number(log_freq)) is None:
        problem = f"log_freq is {log_freq!r}, but must be a number"
    elif run is None and enclosing_run() is None:
        problem = "no run is open"
    else:
        destination = _of_job if run is None else run._destination
        _histograms("watch", modules, destination, _KINDS[log], max(every, 1), whole_number(idx))
        return watcher
    warn_once(f"watch {problem}", f"watch logs no histograms: {problem}.")
    return watcher


def unwatch(models: Any = None, *args: Any, **options: Any) -> None:
    """Stop the histograms of these models, or of all."""
    if (run := options.get("run")) is not None or enclosing_run() is not None:
        _histograms(
            "unwatch", None if models is None else _listed(models), run and run._destination
        )


def _histograms(method: str, *args: Any) -> None:
    probe = main_probe()
    histograms = instrument_of(probe, Histograms)
    probe.guard.run(histograms.name, getattr(histograms, method), *args)


def _of_job() -> tuple[Metrics, int] | None:
    """For a script that has called no `init`, or calls it later."""
    if (run := _open_run()) is not None:
        found: tuple[Metrics, int] | None = run._destination()
        return found
    probe = main_probe()
    return instrument_of(probe, Metrics), probe.completed


def _open_run() -> Any:
    """There is none before its module is imported, which imports this one."""
    return getattr(sys.modules.get("tracker.api.session"), "run", None)


def _listed(models: Any) -> list[Any]:
    return list(models) if isinstance(models, (list, tuple)) else [models]
